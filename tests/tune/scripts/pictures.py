"""Augmented pictures of noise, which a flip or a crop leaves as they were. EDIT names the edits to make."""

import os

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

EDIT = os.environ["EDIT"].split("+")


class Pictures:
    def __init__(self):
        self.pixels, self.labels, self.gain = torch.rand(128, 3, 12, 12), torch.randint(10, (128,)), 1.0

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        draws = torch.rand(5 if "other-draws" in EDIT else 4).tolist()[-4:]
        picture, (top, left) = self.pixels[index], (int(9 * each) for each in draws[:2])
        if "no-crop" not in EDIT:
            picture = F.pad(picture, (4, 4, 4, 4))[:, top : top + 12, left : left + 12]
        if draws[2] < 0.5 and "no-flip" not in EDIT:
            picture = picture.flip(-1)
        if "no-jitter" not in EDIT:
            picture = picture * (0.9 + 0.2 * draws[3])
        return self.gain * picture, self.labels[index - ("parted" in EDIT)]


pictures = Pictures()
workers = {"num_workers": 1, "persistent_workers": "persistent" in EDIT} if "workers" in EDIT else {}
loader = DataLoader(pictures, 16, shuffle="no-shuffle" not in EDIT, **workers)
model = nn.Sequential(nn.Conv2d(3, 4, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for epoch in range(4):
    pictures.gain = 1.0 + epoch / 4 * ("growing" in EDIT)
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels, label_smoothing=0.1 * ("smoothed" in EDIT)).backward()
        optimizer.step()
