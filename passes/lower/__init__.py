"""From global layouts to one scheduled program for each rank."""
