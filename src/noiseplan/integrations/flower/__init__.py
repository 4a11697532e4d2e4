"""Runs a plan's rounds in Flower: `PlanStrategy` on the server, and `NamedClientApp` on each client."""

from typing import TYPE_CHECKING, Any

from noiseplan.integrations.flower._client import NamedClientApp

if TYPE_CHECKING:
    from noiseplan.integrations.flower._strategy import PlanStrategy

__all__ = ["NamedClientApp", "PlanStrategy"]


def __getattr__(name: str) -> Any:
    # A SuperNode starts a process for each message, and should not pay for importing torch.
    if name != "PlanStrategy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from noiseplan.integrations.flower._strategy import PlanStrategy

    return PlanStrategy
