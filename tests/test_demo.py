import numpy as np
import pytest
from opacus import PrivacyEngine

from noiseplan import demo


def test_the_plan_and_real_opacus_are_tuned_alike_and_spend_the_same(monkeypatch):
    """With too few runs to show the gain, which the whole demo measures."""
    engines = []
    monkeypatch.setattr(demo, "PrivacyEngine", lambda: engines.append(PrivacyEngine()) or engines[-1])
    for name, value in {"RATES": (1e-9, 5.0), "TUNING_RUNS": 1, "TRAINING_RUNS": 2}.items():
        monkeypatch.setattr(demo, name, value)
    result = demo.run(progress=False)
    assert (result.plan.notes.evidence, result.plan.geometry is not None) == ("optimizer-only", True)
    assert (result.learning_rate, result.uniform_learning_rate, len(engines)) == (5, 5, 4)
    assert engines[-1].accountant.history == [(result.uniform_plan.noise_multipliers[0], 1 / 6, 48)]
    assert engines[-1].get_epsilon(1e-5) == pytest.approx(result.plan.epsilon, abs=0.03)
    assert min(*result.accuracy, *result.uniform_accuracy) > 0.8  # Usually near 0.9, give or take 0.01.
    assert result.gain.mean == pytest.approx(np.mean(result.accuracy) - np.mean(result.uniform_accuracy))
