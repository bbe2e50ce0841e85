"""The interleaved timing that `python -m torchgd` uses too."""

from torchgd.selftest.timing import Task, Timing, interleave

__all__ = ["Task", "Timing", "interleave"]
