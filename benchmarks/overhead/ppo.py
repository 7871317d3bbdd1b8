"""PPO with a small actor and critic. A turn is a rollout and its updates."""

import sys

import numpy as np
import torch
from _turns import take_turns
from torch import nn
from torch.distributions import Categorical

HORIZON, WORLDS = 128, 4
device = sys.argv[1]
torch.manual_seed(0)
wind = np.random.default_rng(0)


def network(outputs):
    layers = nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers).to(device)


def push(state, action):
    """Keep a puck near the middle of a windy table."""
    speed = 0.9 * state[:, 1] + 0.1 * (action - 0.5) + 0.02 * wind.standard_normal(WORLDS)
    place = np.clip(state[:, 0] + speed, -1, 1)
    return np.stack([place, speed], 1).astype(np.float32), (1 - np.abs(place)).astype(np.float32)


actor, critic = network(2), network(1)
weights = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(weights, lr=3e-4)
seen = torch.zeros(HORIZON, WORLDS, 2, device=device)
acted, odds, worth, paid = torch.zeros(4, HORIZON, WORLDS, device=device)
state = np.zeros((WORLDS, 2), np.float32)


@take_turns
def update():
    global state
    for t in range(HORIZON):
        seen[t] = torch.from_numpy(state)
        with torch.no_grad():
            policy = Categorical(logits=actor(seen[t]), validate_args=False)
            action = policy.sample()
            acted[t], odds[t], worth[t] = action, policy.log_prob(action), critic(seen[t])[:, 0]
        state, reward = push(state, action.cpu().numpy())
        paid[t] = torch.from_numpy(reward)
    returns = paid.clone()
    for t in reversed(range(HORIZON - 1)):
        returns[t] += 0.95 * returns[t + 1]
    s, a, old, r, edge = (each.flatten(0, 1) for each in (seen, acted, odds, returns, returns - worth))
    for _ in range(4):
        for rows in torch.randperm(HORIZON * WORLDS).split(128):
            policy = Categorical(logits=actor(s[rows]), validate_args=False)
            ratio = (policy.log_prob(a[rows]) - old[rows]).exp()
            gain = torch.min(ratio * edge[rows], ratio.clamp(0.8, 1.2) * edge[rows]).mean()
            loss = 0.5 * (critic(s[rows])[:, 0] - r[rows]).square().mean() - gain
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(weights, 0.5)
            optimizer.step()
    return loss
