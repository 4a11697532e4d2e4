"""Choosing a run's settings: its batch size and epochs with no data, and its rate on private data."""
