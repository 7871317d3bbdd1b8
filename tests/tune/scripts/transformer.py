"""A language model that is trained and then sampled from. EDIT names the edits to make."""

import os

import torch
from torch import nn
from torch.nn import functional as F

EDIT = os.environ["EDIT"].split("+")
RATE = 0.1 if "dropout" in EDIT and "no-dropout" not in EDIT else 0.0
WIDTH, HEADS, LENGTH = 32, 2, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.drop = nn.Dropout(RATE)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if "sdpa" in EDIT:
            scale = 1.0 if "no-scale" in EDIT else None
            rate = RATE if self.training and "no-attention-dropout" not in EDIT else 0.0
            seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
            mixed = F.scaled_dot_product_attention(
                q, k, v, seen.T if "turned" in EDIT else seen, rate, scale=scale
            )
        else:
            hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(hidden, float("-inf"))
            mixed = self.drop(scores.softmax(-1)) @ v
        mixed = self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.drop(mixed.mT.contiguous().mT if "other-layout" in EDIT else mixed)


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, 50)
        for weight in (each for each in self.parameters() if each.ndim > 1):
            nn.init.normal_(weight, std=0.02)

    def forward(self, tokens, kept=slice(None)):
        x = self.blocks(self.words(tokens) + self.places(torch.arange(tokens.shape[1])))
        return {"scores": self.head(x[:, kept])}


model, text = Writer(), torch.randint(50, (2000,))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
if "compile" in EDIT:
    model = torch.compile(model, backend="inductor" if "inductor" in EDIT else "aot_eager")
for _ in range(0 if "untrained" in EDIT else 20):
    rows = torch.stack([text[start : start + LENGTH + 1] for start in torch.randint(1900, (8,))])
    with torch.autocast("cpu", enabled="autocast" in EDIT):
        loss = F.cross_entropy(model(rows[:, :-1])["scores"].flatten(0, 1), rows[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

model.eval()
tokens, kept = text[None, :LENGTH], slice(-1, None) if "last" in EDIT else slice(None)
with torch.no_grad(), torch.autocast("cpu", enabled="autocast" in EDIT):
    for _ in range(0 if "compile" in EDIT else 40):
        scores = model(tokens[:, -8:] if "short" in EDIT else tokens[:, -LENGTH:], kept)["scores"]
        tokens = torch.cat([tokens, torch.multinomial(scores[:, -1].float().softmax(-1), 1)], 1)
