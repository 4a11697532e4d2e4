"""Where to spend: measuring inputs, whitening layers and scaling their rates."""
