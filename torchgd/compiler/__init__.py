"""From a rule to stages: wrappers and codecs go around it, and reductions cut it."""
