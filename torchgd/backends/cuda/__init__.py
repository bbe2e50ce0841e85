"""The GPU backend: Triton compiles each stage."""
