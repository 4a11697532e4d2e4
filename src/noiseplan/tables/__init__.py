"""Standardises the columns of a private table, inside the budget. docs/tables.md has the method."""
