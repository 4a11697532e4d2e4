"""A study in words, tables, charts and one HTML page."""
