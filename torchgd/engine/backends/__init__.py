"""Ways to run a program. None of them knows an optimizer by name."""
