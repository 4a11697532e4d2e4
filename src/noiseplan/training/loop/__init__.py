"""Follows a batch through a hand-written loop, which may only do what keeps its records apart."""
