"""Runs a plan under Lightning, which is never imported."""
