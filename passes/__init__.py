"""Rewrites of the IR, one a file, grouped by stage."""
