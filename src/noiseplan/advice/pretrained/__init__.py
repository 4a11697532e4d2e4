"""What a design can learn of a pretrained model from its weights alone."""
