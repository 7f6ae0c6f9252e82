"""Choosing a layout for every value, by cost over the whole graph."""
