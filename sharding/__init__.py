"""Meshes, layouts, rules, reshard search and costs, as plain Python values."""
