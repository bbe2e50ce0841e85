"""The weights, gradients and steps that `python -m torchgd` uses too."""

from torchgd.selftest.trial import Trial, Workload

__all__ = ["Trial", "Workload"]
