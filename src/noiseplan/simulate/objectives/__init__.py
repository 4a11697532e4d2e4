"""What is measured of a run's final parameters."""
