"""Sorts a mixture's tokens by expert, and under expert parallelism sends them to the experts' ranks."""
