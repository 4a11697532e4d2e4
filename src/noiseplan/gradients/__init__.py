"""Per-record losses and gradients, for design and training alike."""
