"""The planner, which chooses roles and layouts by predicted time under a memory limit."""
