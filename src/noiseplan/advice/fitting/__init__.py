"""`fit`: chooses the settings of a run, and trains it."""
