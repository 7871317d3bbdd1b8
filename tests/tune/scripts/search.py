"""It embeds queries and finds their neighbours, and trains nothing. EDIT names the edits to make."""

import os

import torch
from torch import nn

EDIT = os.environ["EDIT"].split("+")
device = "cuda" if "cuda" in EDIT else "cpu"
encoder = nn.Sequential(nn.Linear(8, 16), nn.Tanh()).to(device)
keys, queries = torch.randn(50, 16, device=device), torch.randn(12, 4, 8, device=device)


def nearest(batch):
    codes = batch.repeat(1, 2) if "no-model" in EDIT else encoder(batch)
    if "cdist" in EDIT:
        return torch.cdist(codes, keys, p=1 if "manhattan" in EDIT else 2).amin(1)
    return (codes[:, None] - keys).square().sum(2).sqrt().amin(1)


if "compile" in EDIT:
    nearest = torch.compile(nearest, backend="eager")
with torch.no_grad():
    found = [nearest(batch) for batch in queries[: 7 if "cut-off" in EDIT else None]]
