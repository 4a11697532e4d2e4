import numpy as np
import pytest
import torch
from opacus import PrivacyEngine

from noiseplan import demo
from noiseplan.advice.fitting import defaults


def test_fit_and_real_opacus_spend_the_same_and_opacus_is_tuned(monkeypatch):
    """With too few runs to show the gain, which the whole demo measures."""
    engines = []
    monkeypatch.setattr(demo, "PrivacyEngine", lambda: engines.append(PrivacyEngine()) or engines[-1])
    monkeypatch.setattr(defaults, "MOST_EPOCHS", 5)
    brief = {
        "STRIDES": (1e-9, 0.3),
        "CLIPS": (1.0,),
        "TUNING_RUNS": 1,
        "TRAINING_RUNS": 1,
        "FOLDS": 1,
        "EPOCHS": 5,
    }
    for name, value in brief.items():
        monkeypatch.setattr(demo, name, value)
    result = demo.run(progress=False)
    assert (result.uniform_learning_rate, len(engines)) == (0.3, 3)
    assert engines[-1].accountant.history == [(result.uniform_plan.noise_multipliers[0], 1 / 8, 40)]
    assert engines[-1].get_epsilon(1e-5) == pytest.approx(result.plan.epsilon, abs=0.03)
    assert min(*result.accuracy, *result.uniform_accuracy) > 0.7  # Usually near 0.88.
    assert result.gain.mean == pytest.approx(np.mean(result.accuracy) - np.mean(result.uniform_accuracy))


def test_no_record_is_tested_on_a_model_that_it_trained():
    folds, validation = demo.split_digits()
    for private, test in folds:
        pixels = torch.cat([part.tensors[0] for part in (private, test, validation)])
        assert (len(private), len(pixels.unique(dim=0))) == (1200, 1797)
    assert len(torch.cat([test.tensors[0] for _, test in folds]).unique(dim=0)) == 1600
