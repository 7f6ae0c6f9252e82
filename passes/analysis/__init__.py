"""What passes and reports ask about a function. Nothing here changes one."""
