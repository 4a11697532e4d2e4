"""Trains on scikit-learn's digits under a plan, with Accelerate, physical batches and a scheduler.

pip install ".[examples]"
python examples/accelerate_digits.py
"""

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.integrations.opacus import make_private


def main() -> None:
    accelerator = Accelerator()
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16).float(), torch.tensor(labels)
    records = TensorDataset(images[:1500], labels[:1500])

    model, loss = nn.Linear(64, 10).to(accelerator.device), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=3.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.97)
    sampling = npl.Poisson(batch_size=250, records=1500)
    recipe = npl.Recipe(model, loss, optimizer, scheduler, epochs=5, clip=1.0, sampling=sampling)
    plan = npl.design(recipe, npl.Budget(epsilon=3, delta=1e-5))

    model, private, loader = make_private(
        plan, model, optimizer, records, scale_lr=True, max_physical_batch_size=128
    )
    model, optimizer = accelerator.prepare(model, private)
    for batch in loader:
        inputs, targets = (field.to(accelerator.device) for field in batch)
        optimizer.zero_grad()
        accelerator.backward(loss(model(inputs), targets))
        optimizer.step()
        if private.updated:  # Only the last physical batch of a step updates the model.
            scheduler.step()

    guesses = model(images[1500:].to(accelerator.device)).argmax(1).cpu()
    print(
        f"Accuracy {(guesses == labels[1500:]).float().mean():.1%} after {private.steps_taken} of "
        f"{plan.steps} steps, at epsilon {plan.epsilon:.2f}."
    )


if __name__ == "__main__":
    main()
