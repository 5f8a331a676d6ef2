"""Published benchmarks of several tasks: where each lies on disk, how it is split and what it should hold."""
