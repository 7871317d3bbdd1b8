"""moved_wait.py with the loss's convolutions done through the FFT. It learns the same, up to rounding."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
side, kernel, depth, batch_size = (256, 200, 80, 8) if device.type == "cuda" else (40, 30, 1, 4)
torch.manual_seed(0)

codes, pictures = torch.randn(20 * batch_size, 32), torch.rand(20 * batch_size, 1, side, side)
if "--resident" in sys.argv:
    codes, pictures = codes.to(device), pictures.to(device)
loader = DataLoader(TensorDataset(codes, pictures), batch_size=batch_size, shuffle=True)

layers = [layer for _ in range(depth) for layer in (nn.Linear(32, 32), nn.Tanh())]
generator = nn.Sequential(*layers, nn.Linear(32, side * side), nn.Sigmoid(), nn.Unflatten(1, (1, side, side)))
generator = generator.to(device)
optimizer = torch.optim.Adam(generator.parameters())
filters = torch.randn(30, 1, kernel, kernel, device=device) / kernel


def fft_conv(x, w, pad):
    x = F.pad(x, pad)
    size = [n - min(pad) for n in x.shape[-2:]]  # the transform wraps round, so the two sides share zeros
    size = [n + -n % 2 ** max(n.bit_length() - 3, 0) for n in size]
    a, b = torch.fft.rfftn(x, size), torch.fft.rfftn(w, size).conj()
    y = torch.fft.irfftn(torch.einsum("...ixy,oixy->...oxy", a, b), size)
    return y[..., : x.shape[-2] - w.shape[-2] + 1, : x.shape[-1] - w.shape[-1] + 1]


def filtered_loss(prediction, target):
    same = ((kernel - 1) // 2, kernel // 2) * 2
    seen = fft_conv(prediction, filters, same)
    wanted = fft_conv(target, filters, same)
    return F.mse_loss(seen, wanted)


for epoch in range(2):
    for code, picture in loader:
        code, picture = code.to(device), picture.to(device)
        prediction = generator(code)
        loss = filtered_loss(prediction, picture)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.5f}")
