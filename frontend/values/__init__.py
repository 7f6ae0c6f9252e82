"""What becomes of the values that Python reads from tensors, and of the shapes that depend on values."""
