"""One plan for several descriptions."""
