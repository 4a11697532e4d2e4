"""What a run checks of its arguments, and so that it does not waste its budget."""
