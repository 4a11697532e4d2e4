"""Clipped training on records, as a dynamics."""
