"""What designs, steps and certificates cost."""
