"""`python -m noiseplan`, which is also how torchrun starts it."""

from noiseplan.cli import main

if __name__ == "__main__":
    main()
