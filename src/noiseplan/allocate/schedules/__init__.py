"""When to spend, with independent noise."""
