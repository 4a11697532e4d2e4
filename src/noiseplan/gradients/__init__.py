"""Per-record gradients, for design and training alike: factors, layer rules, clipping and the validator."""
