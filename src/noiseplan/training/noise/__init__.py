"""A run's secret, and the noise and other draws that come from it."""
