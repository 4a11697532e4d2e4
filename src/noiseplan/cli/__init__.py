"""The commands, and what they read and print. Importing this loads no torch."""

from noiseplan.cli.commands import main

__all__ = ["main"]
