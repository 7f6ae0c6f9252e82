"""Traces equal layers once. A layer that must do what an earlier one did gets that one's calls."""
