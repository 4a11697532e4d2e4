"""from-opacus.md: an Opacus script with one import changed."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import noiseplan as npl
from noiseplan.compat import BatchMemoryManager, PrivacyEngine

images, labels = load_digits(return_X_y=True)
images, labels = torch.tensor(images / 16).float(), torch.tensor(labels)
loader = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=250, shuffle=True)
model = nn.Linear(64, 10)
optimizer = torch.optim.SGD(model.parameters(), lr=4.0)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.8)

engine = PrivacyEngine()
model, optimizer, loader = engine.make_private_with_epsilon(
    module=model,
    optimizer=optimizer,
    data_loader=loader,
    target_epsilon=3,
    target_delta=1e-5,
    epochs=4,
    max_grad_norm=1.0,
    scheduler=scheduler,
    scheduler_interval="epoch",
)
steps, spent, total_loss = [], [], 0.0
for _ in range(4):
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=200, optimizer=optimizer) as parts:
        for x, y in parts:
            assert len(x) <= 200
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            total_loss += loss.item() * len(x)
    scheduler.step()
    steps.append(optimizer.steps_taken)
    spent.append(engine.get_epsilon(1e-5))

assert steps == [6, 12, 18, 24]
assert 0 < spent[0] < spent[1] < 2.9 < spent[3] <= 3
assert total_loss > 0
assert abs(optimizer.param_groups[0]["lr"] - 4.0 * 0.8**4) < 1e-9  # Logs see the script's own rate.
assert (model(images[1500:]).argmax(1) == labels[1500:]).float().mean() > 0.55

engine.plan.save("plan.json")
assert npl.Plan.load("plan.json").sampling == npl.Poisson(batch_size=250, records=1500)
