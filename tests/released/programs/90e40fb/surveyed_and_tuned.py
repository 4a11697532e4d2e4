"""learning-rate.md and tuning.md: the batch size from no data, and the rate from private data."""

import dataclasses

import torch

import noiseplan as npl
from noiseplan.integrations.opacus import make_private

inputs = torch.randn(240, 3)
targets = (inputs.sum(1) > 0).long()
private = torch.utils.data.TensorDataset(inputs, targets)
model, loss = torch.nn.Linear(3, 2), torch.nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
sampling, budget = npl.FixedOrder(batch_size=60, records=240), npl.Budget(epsilon=8, delta=1e-5)
recipe = npl.Recipe(model, loss, optimizer, epochs=2, clip=1, sampling=sampling)

found = npl.survey(recipe, budget, max_epochs=4)
choice = found.recommended
assert choice in found.rows
assert choice.noise <= 1.05 * min(row.noise for row in found.rows)
sampling = npl.FixedOrder(batch_size=choice.batch_size, records=240)
recipe = dataclasses.replace(recipe, epochs=choice.epochs, sampling=sampling)

tuning = npl.tune(recipe, budget, private, folder="tuning", trials=3)
assert round(tuning.certificate.epsilon, 2) == 8
assert len(tuning.scores) == 3
again = npl.tune(recipe, budget, private, folder="tuning", trials=3)  # Noise is fresh, so no trial ran again.
assert (again.scores, again.plan.learning_rate) == (tuning.scores, tuning.plan.learning_rate)

model, optimizer, loader = make_private(tuning.plan, model, optimizer, private, scale_lr="advised")
for x, y in loader:
    optimizer.zero_grad()
    loss(model(x), y).backward()
    optimizer.step()
assert optimizer.steps_taken == choice.steps
assert (model.to_standard_module()(inputs).argmax(1) == targets).float().mean() > 0.7
