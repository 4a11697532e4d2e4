"""Which candidate wins, at what learning rate, and what may be claimed for it."""
