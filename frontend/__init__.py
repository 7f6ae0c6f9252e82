"""From torch to IR: capture, guards and import."""
