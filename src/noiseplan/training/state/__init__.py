"""What a run saves, so that it can go on later."""
