"""Our speed as a ratio to the fastest peer's: ``python -m benchmarks.speed [WORK ...]``."""
