"""tutorial.md and training.md: a loop that stops after three epochs, and goes on from its files."""

import os

import torch
from sklearn.datasets import load_digits

import noiseplan as npl
from noiseplan.integrations.opacus import make_private

images, labels = load_digits(return_X_y=True)
images, labels = torch.tensor(images / 16).float(), torch.tensor(labels)
private, loss = torch.utils.data.TensorDataset(images[:1500], labels[:1500]), torch.nn.CrossEntropyLoss()


def build():
    model = torch.nn.Linear(64, 10)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(until):
    plan = npl.Plan.load("plan.json")
    model, optimizer, loader = make_private(
        plan, *build(), private, scale_lr="advised", clipping="ghost", max_physical_batch_size=200
    )
    if os.path.exists("checkpoint.pt"):
        saved = torch.load("checkpoint.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    updates = 0
    for epoch in loader.epochs():
        for inputs, targets in epoch:
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()
            updates += optimizer.updated
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.tmp")
        os.replace("checkpoint.tmp", "checkpoint.pt")
        if optimizer.steps_taken == until:
            break
    return model.to_standard_module().eval(), updates, optimizer.epsilon_spent()


model, optimizer = build()
sampling = npl.Poisson(batch_size=250, records=1500)
recipe = npl.Recipe(model, loss, optimizer, epochs=8, clip=1.0, sampling=sampling)
plan = npl.design(recipe, npl.Budget(epsilon=3, delta=1e-5))
plan.save("plan.json")
assert npl.Plan.load("plan.json").fingerprint == plan.fingerprint
assert (plan.certificate.adjacency, plan.rho) == ("add-remove", None)
assert 0.01 < plan.certificate.attack_rate(0.01) < 0.1

_, first, halfway = train(until=18)
model, rest, spent = train(until=plan.steps)
assert (first, rest) == (18, 30)
assert 0 < halfway < 2.9 < spent <= 3
assert (model(images[1500:]).argmax(1) == labels[1500:]).float().mean() > 0.65
