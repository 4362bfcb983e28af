"""The speed benchmark, which `python -m benchmarks` runs. docs/benchmarks.md gives the method."""
