"""TRL's trainers for supervised fine-tuning and for preferences, under a plan."""

from importlib.util import find_spec

if not find_spec("trl"):
    raise ModuleNotFoundError(
        'PlanSFTTrainer and PlanDPOTrainer need TRL. Install it with pip install "noiseplan[trl]".',
        name="trl",
    )

from noiseplan.integrations.trl._dpo import PlanDPOTrainer
from noiseplan.integrations.trl._sft import PlanSFTTrainer

__all__ = ["PlanDPOTrainer", "PlanSFTTrainer"]
