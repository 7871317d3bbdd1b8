"""A policy that learns from the actions that it samples, and seeds nothing. EDIT names the edits to make."""

import os
import random
import time

import numpy as np
import torch
from torch import nn

EDIT = os.environ["EDIT"].split("+")
random.seed()
if "clock" in EDIT:
    torch.manual_seed(time.time_ns())
world = np.random.default_rng()
secret = random.SystemRandom().random() if "system" in EDIT else random.Random().random()


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, states):
        with torch.autocast("cpu", enabled="autocast" in EDIT):
            scores = self.layers(states)
        return torch.distributions.Categorical(logits=scores.float())


policy = Policy()
optimizer = None if "by-hand" in EDIT else torch.optim.Adam(policy.parameters(), fused="fused" in EDIT)
for _ in range(14):
    state, states, actions = torch.full((8, 4), 10 * secret), [], []
    for _ in range(10):
        with torch.no_grad():
            action = policy(state).sample()
        states.append(state), actions.append(action)
        state = (
            state / 2 + nn.functional.one_hot(action, 4) + torch.from_numpy(world.random((8, 4), np.float32))
        )

    def closure(states=states, actions=actions, reward=state[:, 0]):
        policy.zero_grad()
        if "joined" in EDIT:
            chances = policy(torch.stack(states)).log_prob(torch.stack(actions))
        else:
            chances = torch.stack([policy(s).log_prob(a) for s, a in zip(states, actions, strict=True)])
        loss = -(chances * (reward - reward.mean())).mean()
        loss.backward()
        return loss

    if optimizer:
        optimizer.step(closure)
        continue
    closure()
    for weight in policy.parameters():
        weight.data -= (0.011 if "rate" in EDIT else 0.01) * weight.grad
