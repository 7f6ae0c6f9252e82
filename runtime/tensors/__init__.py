"""Parameters as DTensors: their layouts, their initial values and their files."""
