"""`tune`: chooses a learning rate on private data, inside the budget."""
