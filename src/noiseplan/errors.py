"""The error that noiseplan raises on purpose."""


class NoiseplanError(Exception):
    """Bad input, or a request that cannot be met safely. The message names the cause and the remedy."""


class DivergenceError(NoiseplanError):
    """A simulated run, or its derivative, blew up."""


class TooLargeError(NoiseplanError):
    """A simulated run, or its derivative, does not fit in the memory limit."""


class NoDerivativeError(TooLargeError):
    """No memory limit would do: one of the model's operations cannot be differentiated twice."""
