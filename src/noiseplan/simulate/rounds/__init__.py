"""Federated rounds on clients, as a dynamics."""
