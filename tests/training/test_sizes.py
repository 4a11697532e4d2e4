from contextlib import nullcontext

import pytest
import torch
from torch import nn

import noiseplan as npl
from noiseplan.integrations.opacus import make_private

from ..support.plans import plan_of


@pytest.mark.parametrize(
    ("fakes", "is_stepped", "is_refused"),
    [(len, True, True), (len, False, False), (lambda batch: 20, True, False)],
)
def test_a_generator_may_not_learn_the_sizes_of_a_plans_batches(fakes, is_stepped, is_refused):
    critic, generator = nn.Linear(3, 1), nn.Linear(3, 3)
    plan, other = plan_of(npl.Poisson(batch_size=20, records=200), 8), torch.optim.SGD(generator.parameters())
    optimizer = torch.optim.SGD(critic.parameters())
    critic, optimizer, loader = make_private(plan, critic, optimizer, torch.randn(200, 3), insecure_seed=0)
    with (
        pytest.raises(npl.NoiseplanError, match="fixed number of new fakes") if is_refused else nullcontext()
    ):
        for batch in loader:
            optimizer.zero_grad()
            critic(batch).mean().backward()
            optimizer.step()
            critic(generator(torch.randn(fakes(batch), 3))).mean().backward()
            if is_stepped:
                other.step()
    assert (optimizer.steps_taken < 8) == is_refused
