"""How good the advised rate, the survey and the tuning are."""
