"""One small layer, called 300 times in each step by a recursive function. A turn is 4 steps."""

import sys

import torch
from _turns import take_turns
from torch import nn

device = sys.argv[1]
torch.manual_seed(0)
cell = nn.Linear(4, 4).to(device)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)


def state_after(length):
    return cell(state_after(length - 1)).tanh() if length else torch.ones(4, device=device)


@take_turns
def steps():
    for _ in range(4):
        loss = state_after(300).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss
