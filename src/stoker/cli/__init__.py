"""The command line: reads flags and the environment once, and builds frozen configs."""
