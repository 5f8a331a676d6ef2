"""Speed and accuracy measurements. Run one as ``python -m benchmarks.NAME``."""
