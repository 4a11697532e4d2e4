"""Design models: how noise travels from a step to the final model."""
