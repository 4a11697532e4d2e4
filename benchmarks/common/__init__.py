"""Data, recipes, training loops and saved results."""
