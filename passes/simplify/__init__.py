"""Rewrites that remove work, whatever the layouts."""
