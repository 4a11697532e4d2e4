"""Trains a Hugging Face model under a plan, through its Trainer."""

from noiseplan.integrations.transformers._trainer import PlanTrainer

__all__ = ["PlanTrainer"]
