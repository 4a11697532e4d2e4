"""Draws, reads and collates the batches that a plan's sampling calls for."""
