"""Standardises the columns of a private table, inside the budget. docs/fit.md has the method."""
