"""Running a plan in a training framework."""
