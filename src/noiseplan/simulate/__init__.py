"""Runs on public data, and their derivatives: how noise travels from a step to the final model."""
