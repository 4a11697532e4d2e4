"""What a user describes: a Recipe, a Federated or a Linear, and what a design makes of each."""
