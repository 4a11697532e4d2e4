"""The error that noiseplan raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager

MODEL_FAILURES = (RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError)
"""What a user's model, loss or collator raises when it does not suit its input."""


class NoiseplanError(Exception):
    """Bad input, or a request that cannot be met safely. The message names the cause and the remedy."""


class DivergenceError(NoiseplanError):
    """A simulated run, or its derivative, blew up."""


class TooLargeError(NoiseplanError):
    """A simulated run, or its derivative, does not fit in the memory limit."""


class NoDerivativeError(TooLargeError):
    """No memory limit would do: one of the model's operations cannot be differentiated twice."""


@contextmanager
def explained(message: str) -> Iterator[None]:
    """Turns a failure of the user's code into `message`, which has {} in the place of the cause."""
    try:
        yield
    except MODEL_FAILURES as error:
        raise NoiseplanError(message.format(error)) from error
