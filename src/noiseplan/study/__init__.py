"""Evidence before spending: comparison, transfer and the report."""
