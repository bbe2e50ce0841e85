"""What `python -m torchgd` runs. The benchmarks build on it; it is not a public API."""
