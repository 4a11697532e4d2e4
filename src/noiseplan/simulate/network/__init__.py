"""The user's network as a function that a simulation can batch and differentiate."""
