"""What the command line reads and prints. Nothing here imports torch."""
