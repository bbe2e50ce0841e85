"""Turns a rule into one pass over all tensors. See docs/architecture.md."""
