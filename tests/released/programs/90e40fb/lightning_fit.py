"""frameworks.md: Lightning, with physical batches, a scheduler and public validation."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import noiseplan as npl
from noiseplan.integrations.opacus import make_private

features = torch.randn(2500, 20)
labels = features[:, :3].argmax(1)
private, public = TensorDataset(features[:2000], labels[:2000]), TensorDataset(features[2000:], labels[2000:])
model, loss = torch.nn.Linear(20, 3), torch.nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=5.0)
sampling = npl.Poisson(batch_size=500, records=2000)
recipe = npl.Recipe(model, loss, optimizer, epochs=3, clip=1.0, sampling=sampling)
plan = npl.design(recipe, npl.Budget(epsilon=2, delta=1e-5))


class Task(lightning.LightningModule):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model, self.optimizer = model, optimizer

    def training_step(self, batch, _):
        inputs, targets = batch
        return loss(self.model(inputs), targets)

    def validation_step(self, batch, _):
        inputs, targets = batch
        self.log("accuracy", (self.model(inputs).argmax(1) == targets).float().mean())

    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, gamma=0.9)
        return [self.optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def lr_scheduler_step(self, scheduler, metric):
        if self.optimizer.updated:
            scheduler.step()


model, optimizer, loader = make_private(
    plan, model, optimizer, private, scale_lr=True, max_physical_batch_size=256
)
trainer = lightning.Trainer(max_epochs=3, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(Task(model, optimizer), loader, DataLoader(public, batch_size=500))

assert optimizer.steps_taken == plan.steps == 12
assert abs(optimizer.param_groups[0]["lr"] - 5.0 * 0.9**12) < 1e-9
assert 1.95 < optimizer.epsilon_spent() <= 2
assert trainer.callback_metrics["accuracy"] > 0.7
