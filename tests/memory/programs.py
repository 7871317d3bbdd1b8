"""Models for the tests of memory, and running them with no recorder on a null GPU of a given size."""

import gc
import runpy
import textwrap

import pytest
import torch

IMPORTS = """\
import collections, copy, functools, random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
"""

MODELS = {
    "mlp": """
        model = nn.Sequential(
            nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)
        )
        def draw(size): return torch.empty(size, 1024, device=device), labels(size)
    """,
    "resnet": """
        from torchvision.models import resnet18
        with torch.device(device):
            model = resnet18(num_classes=10)
        def draw(size): return torch.empty(size, 3, 128, 128, device=device), labels(size)
    """,
    "transformer": """
        class Language(nn.Module):
            def __init__(self):
                super().__init__()
                self.words = nn.Embedding(8000, 256)
                self.blocks = nn.ModuleList(
                    nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)
                )
                self.head = nn.Linear(256, 8000)  # made head
            def forward(self, ids):
                x = self.words(ids)
                for block in self.blocks:
                    x = block(x)  # block
                return self.head(x).flatten(0, 1)
        model = Language()
        def draw(size): return labels(size * 128).view(size, 128), labels(size * 128)
    """,
}

TRAINING = """
    model.to(device)
    optimizer = {optimizer}  # optimizer
    for step in range({steps}):  # loop
        optimizer.zero_grad()
        for _ in range({passes}):
            x, y = draw({batch})
            loss = F.cross_entropy(model(x), y)  # forward
            loss.backward()  # backward
        optimizer.step()  # update
"""
SGD, ADAM = "torch.optim.SGD(model.parameters(), lr=0.1)", "torch.optim.Adam(model.parameters())"


def preamble(model, device="cuda"):
    head = (
        f"device = {device!r}\ndef labels(size): return torch.zeros(size, dtype=torch.long, device=device)\n"
    )
    return IMPORTS + head + textwrap.dedent(MODELS.get(model, model))


def training(batch, optimizer=ADAM, steps=16, passes=1):
    body = TRAINING.format(batch=batch, optimizer=optimizer, steps=steps, passes=passes)
    if passes == 1:
        body = body.replace("        for _ in range(1):\n", "").replace("\n            ", "\n        ")
    return textwrap.dedent(body)


def empty_gpu():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def plain_peak(path, text=None):
    """torch's own figure, or None if the script runs out of memory."""
    if text:
        path.write_text(text)
    empty_gpu()
    try:
        runpy.run_path(str(path))
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_allocated()


@pytest.fixture
def gpu_of(monkeypatch):
    """Gives the null GPU so many megabytes beside what earlier tests have left on it."""

    def resize(megabytes):
        torch.cuda.init()
        empty_gpu()
        gc.freeze()  # so that each later collection has only this test's objects to look through
        monkeypatch.setenv("NULL_GPU_GB", str((megabytes * 1e6 + torch.cuda.memory_reserved()) / 2**30))

    monkeypatch.setenv("NULL_GPU_NOCOPY", "1")
    monkeypatch.setenv("NULL_GPU_TFLOPS", "100000")
    monkeypatch.setenv("NULL_GPU_READS_ZERO", "1")
    yield resize
    empty_gpu()
    gc.unfreeze()
