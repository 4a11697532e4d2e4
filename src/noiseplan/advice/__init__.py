"""What a user would otherwise guess: the rate, the clip, the batch size and the epochs."""
