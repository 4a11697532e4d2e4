"""Certified noise plans for differentially private training."""
