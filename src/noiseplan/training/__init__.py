"""The engine that runs a plan: its batches, each record's clipped gradient, and its noise."""
