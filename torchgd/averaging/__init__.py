"""Averages of weights: those that `ema_decay` keeps, and those in a separate model."""
