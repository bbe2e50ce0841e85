"""What goes together in a step, and whether it is safe."""
