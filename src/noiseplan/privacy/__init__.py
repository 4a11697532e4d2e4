"""Budgets, sampling, accounting and the plan: all that a certificate rests on."""
