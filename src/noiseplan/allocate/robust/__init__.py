"""One plan for several models."""
