"""While `tune` checks an edit's results, Loader must do what it does when nothing watches."""

import pytest
import torch
from torchvision import transforms

import truestep
from truestep.capture.hooks.patches import Patches
from truestep.capture.results.hooks import observe
from truestep.capture.results.plan import Watch


class Pictures:
    images, labels = torch.rand(64, 3, 8, 8), torch.arange(64)
    flip = transforms.RandomHorizontalFlip()

    def __len__(self):
        return 64

    def __getitem__(self, at):
        image = torch.nn.functional.pad(self.flip(self.images[at]), (1, 1))
        return image, self.labels[at].item(), float(self.labels[at]), self.images[at].numpy()


@pytest.mark.parametrize("aligned", [False, True])
def test_it_keeps_its_fast_path(tmp_path, aligned):
    plain, patches = truestep.Loader(Pictures(), 16).explain(), Patches()
    try:
        observe(Watch(folder=str(tmp_path), aligned=aligned), patches)
        watched = truestep.Loader(Pictures(), 16).explain()
    finally:
        patches.remove()
    assert watched == plain and plain.startswith("Fast path:")
