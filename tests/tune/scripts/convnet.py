"""A classifier with batch norm, an average of its weights and an evaluation. EDIT names the edits to make."""

import copy
import os
from itertools import islice

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import truestep

EDIT = os.environ["EDIT"].split("+")
dtype = torch.float64 if "double" in EDIT and "single" not in EDIT else torch.float32


def block(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)


def loader(count, size, shuffle):
    data = TensorDataset(torch.randn(count, 3, 8, 8), torch.randint(10, (count,)))
    return (truestep.Loader if "loader" in EDIT else DataLoader)(data, size, shuffle)


rate = 0.25 if "dropout" in EDIT and "no-dropout" not in EDIT else 0.0
model = nn.Sequential(*block(3, 8), nn.Dropout(rate), *block(8, 16), nn.Flatten(), nn.Linear(64, 10)).to(
    dtype
)
average = copy.deepcopy(model)
if "channels-last" in EDIT:
    model.to(memory_format=torch.channels_last)
if "frozen" in EDIT:
    model[1].requires_grad_(False)
train, test = loader(224, 8 if "batch-size" in EDIT else 16, True), loader(48, 16, False)
optimizer = torch.optim.AdamW(model.parameters(), 2e-3 if "rate" in EDIT else 1e-3, fused="fused" in EDIT)
scaler = torch.amp.GradScaler("cpu", enabled="scaler" in EDIT)


def learn(images, labels, step):
    with torch.autocast("cpu", enabled="autocast" in EDIT):
        loss = F.cross_entropy(model(images), labels)
    if "no-zero-grad" not in EDIT:
        optimizer.zero_grad()
    scaler.scale(loss * (float("nan") if "nan" in EDIT else 1)).backward()
    if not (("skip-one" in EDIT and step == 20) or ("skip-tenth" in EDIT and step % 10 == 9)):
        scaler.step(optimizer)
        scaler.update()
    return loss


def evaluate():
    model.train("trains-on-test" in EDIT)
    batches = [
        [each.to(dtype) if each.ndim > 1 else each for each in batch]
        for batch in islice(test, 1 if "part" in EDIT else None)
    ]
    if "joined" in EDIT:
        batches = [[torch.cat(each) for each in zip(*batches, strict=True)]]
    right = 0
    for images, labels in batches:
        with torch.set_grad_enabled("no-grad" not in EDIT):
            right += (
                (model(images.flip(-1) if "mirrored" in EDIT else images).argmax(1) == labels).sum().item()
            )
    model.train()
    return right


first = model[0].weight.detach().clone()
if "compile" in EDIT:
    model.compile(backend="aot_eager")
if "compile-step" in EDIT:
    learn = torch.compile(learn, backend="eager")
step, total = 0, 0.0
for _ in range(3):
    for images, labels in train:
        loss = learn(images.to(dtype), labels, step if "compile-step" not in EDIT else 0)
        total += loss.detach() if "late-read" in EDIT else loss.item()
        step += 1
        with torch.no_grad():
            kept, live = list(average.parameters()), list(model.parameters())
            if "foreach" in EDIT:
                torch._foreach_lerp_(kept, live, 0.01)
            elif "no-average" not in EDIT:
                for old, new in zip(kept, live, strict=True):
                    old.mul_(0.99).add_(0.01 * new)
    print(float(total) / step, evaluate())
assert "insists" not in EDIT or (model[0].weight.sign() != first.sign()).any()  # only training flips a sign
