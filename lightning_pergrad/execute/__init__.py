"""Running a plan during a backward pass."""
