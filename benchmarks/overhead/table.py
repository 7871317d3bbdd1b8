"""A small network fed by a DataLoader. A turn is an epoch of 200 steps."""

import sys

import torch
from _turns import take_turns
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = sys.argv[1]
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(3200, 32), torch.randn(3200, 2)), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


@take_turns
def epoch():
    for x, y in loader:
        loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss
