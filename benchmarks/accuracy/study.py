"""The recipe behind docs/report.png: logistic regression on pooled Fashion-MNIST. See docs/compare.md."""

import torch
from torch import nn

import noiseplan as npl
from benchmarks.common import recipes

STEPS = 200


def recipe() -> npl.Recipe:
    torch.manual_seed(0)
    model = nn.Linear(196, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    return npl.Recipe(
        model,
        nn.CrossEntropyLoss(),
        optimizer,
        torch.optim.lr_scheduler.LambdaLR(optimizer, recipes.flat_then_linear(STEPS)),
        public_data=recipes.fashion(pooled=True)["public"],
        steps=STEPS,
        clip=1.0,
        sampling=npl.FixedOrder(batch_size=500, records=recipes.PRIVATE_RECORDS),
    )
