"""The optimizer by itself: its settings, its update, and how noise travels through it in closed form."""
