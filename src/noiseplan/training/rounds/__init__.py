"""Federated rounds on a trusted server, apart from how updates reach it."""
