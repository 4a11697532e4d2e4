"""Trains on scikit-learn's digits under a plan, with Lightning's Trainer and physical batches.

pip install ".[examples]"
python examples/lightning_digits.py
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import noiseplan as npl
from noiseplan.integrations.opacus import make_private

EPOCHS = 5


class Classifier(lightning.LightningModule):
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.model, self.optimizer = model, optimizer

    def training_step(self, batch, _) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(
            self.model(images), labels
        )  # It has no noise, so it is not logged.

    def validation_step(self, batch, _) -> None:
        images, labels = batch
        self.log("accuracy", (self.model(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    private, public = random_split(digits, [1500, 297], torch.Generator().manual_seed(0))

    model = nn.Linear(64, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    sampling = npl.Poisson(batch_size=250, records=1500)
    recipe = npl.Recipe(model, nn.CrossEntropyLoss(), optimizer, epochs=EPOCHS, clip=1.0, sampling=sampling)
    plan = npl.design(recipe, npl.Budget(epsilon=3, delta=1e-5))

    model, optimizer, loader = make_private(
        plan, model, optimizer, private, scale_lr=True, max_physical_batch_size=128
    )
    trainer = lightning.Trainer(max_epochs=EPOCHS, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(model, optimizer), loader, DataLoader(public, 512))
    print(
        f"Accuracy {trainer.callback_metrics['accuracy']:.1%} after {optimizer.steps_taken} of {plan.steps} "
        f"steps, at epsilon {plan.epsilon:.2f}."
    )


if __name__ == "__main__":
    main()
