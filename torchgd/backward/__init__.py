"""`step_in_backward=True`: the step, taken in buckets while backward runs."""
