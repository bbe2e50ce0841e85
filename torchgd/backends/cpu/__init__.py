"""The CPU backend: Numba compiles each stage, and torch's OpenMP threads run it."""
