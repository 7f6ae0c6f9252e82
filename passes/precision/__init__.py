"""Rewrites that lower the precision of arithmetic or communication."""
