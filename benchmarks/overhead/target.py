"""A small network that learns from a deep one, called with no gradients. A turn is 100 steps."""

import sys

import torch
from _turns import take_turns
from torch import nn

device = sys.argv[1]
torch.manual_seed(0)
target = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(32, 32), nn.ReLU()))).to(device)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@take_turns
def turn():
    for _ in range(100):
        x = torch.randn(16, 32, device=device)
        with torch.no_grad():
            wanted = target(x)
        loss = nn.functional.mse_loss(model(x), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss
