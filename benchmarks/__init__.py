"""Benchmarks. Each module runs as a script."""
