"""What a run has really spent, as opposed to what its plan allows."""
