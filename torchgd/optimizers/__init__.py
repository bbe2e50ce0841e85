"""One file a rule: its equation, its constructor and its maths."""
