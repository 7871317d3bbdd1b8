"""Fingerprints, and the tests on a loader's batches, without starting a script."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

from truestep.capture.hooks.patches import Patches
from truestep.capture.results.hooks import observe
from truestep.capture.results.plan import Watch
from truestep.capture.results.prints import fingerprint, leaves
from truestep.capture.results.samples import described, probe
from truestep.capture.results.seen import LoaderSeen, Look, Seen
from truestep.tune.checks.distributions import verdict_on_batches
from truestep.tune.checks.judging import Judge
from truestep.tune.checks.rounding import SINGLE


@pytest.fixture(autouse=True)
def own_generator():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def test_a_fingerprint_ignores_strides_and_draws_nothing():
    pictures, state = torch.randn(4, 3, 9, 9), torch.get_rng_state()
    plain, other = fingerprint(pictures), fingerprint(pictures.to(memory_format=torch.channels_last))
    assert plain.digest == other.digest and (plain.sketch == other.sketch).all()
    assert (fingerprint(pictures.flip(-1)).sketch != plain.sketch).any()
    assert torch.equal(state, torch.get_rng_state())


def test_a_mask_does_not_drown_the_scores():
    scores, hidden = torch.randn(8, 8), torch.ones(8, 8, dtype=torch.bool).triu(1)
    endless, large = (fingerprint(scores.masked_fill(hidden, each)) for each in (-torch.inf, -1e9))
    assert endless.norm == large.norm < 20


def test_tensors_are_found_in_any_nesting():
    output = {"a": (torch.ones(1), None), "b": torch.distributions.Normal(torch.ones(1), 1.0)}
    assert [path for path, _ in leaves(output)] == [".a.0", ".b.loc", ".b.scale"]


def test_weights_are_held_only_while_they_are_observed(tmp_path):
    weight, patches = torch.ones(3, requires_grad=True), Patches()
    weight.grad, optimizer = torch.ones(3), torch.optim.SGD([weight], 0.5)
    try:
        observe(Watch(folder=str(tmp_path)), patches)
        optimizer.step()
    finally:
        patches.remove()
    held = weight.detach().clone()
    optimizer.step()
    assert (held - 1).abs().max() < 0.1 and torch.equal(weight, held - 0.5)


def evaluated(*outputs):
    seen = Seen()
    for turn, output in enumerate(outputs):
        made = seen.prints[Look("output", "model", 0, turn)] = fingerprint(output, with_rows=True)
        made.at, seen.counts["output", "model", 0] = turn, turn + 1
    return seen


def judged(base, edited, nudged=None):
    return Judge(evaluated(*base), evaluated(*edited), SINGLE, nudged and evaluated(*nudged)).verdict()


def test_calls_may_be_dropped_joined_or_trimmed():
    scores = torch.randn(6, 4, 5, 10)
    assert judged(scores.repeat_interleave(2, 0), scores).results == "identical"
    assert judged(scores, [scores.flatten(0, 1)]).results == "rounding"
    assert judged(scores, scores[:, :, -1]).results == "rounding"
    assert judged(scores, scores[:, :, -1] * 1.01).results == "different"
    assert judged(scores, scores[..., :5]).results == "unchecked"


def test_nans_prove_nothing_on_both_sides_and_differ_on_one():
    scores = torch.randn(3, 10)
    assert (
        judged(scores * torch.nan, scores * torch.nan).reason
        == "the results are not finite, with or without it"
    )
    assert "only one side is finite" in judged(scores, scores * torch.nan).reason


def test_rounding_is_what_a_nudge_does():
    scores = torch.randn(3, 10)
    assert judged(scores, scores * 1.001).results == "different"
    assert judged(scores, scores * 1.001, [*scores * 1.0005]).results == "rounding"
    assert "already differ too much" in judged(scores, scores * 1.001, [*scores * 2]).reason


def test_a_run_may_go_astray_only_about_where_a_nudged_one_does():
    scores = torch.randn(400, 10)

    def astray(step):
        return [*scores[:step], *torch.randn(400 - step, 10)]

    assert judged(scores, astray(30), astray(50)).steps == 30
    assert judged(scores, astray(10), astray(390)).results == "different"


class Noise:
    """Pictures whose distribution neither a flip nor a shift changes."""

    def __init__(self, lost=""):
        generator = torch.Generator().manual_seed(0)
        self.lost, self.pixels = lost, F.pad(torch.rand(64, 1, 6, 6, generator=generator), (1, 1, 1, 1))

    def __len__(self):
        return 64

    def __getitem__(self, index):
        top, left, flip, rare = torch.rand(4).tolist()
        picture = self.pixels[index, :, int(3 * top) :, int(3 * left) :][:, :6, :6]
        picture = picture.flip(-1) if flip < 0.5 and self.lost != "flip" else picture
        picture = picture / 2 if rare < 0.1 and self.lost != "a rare step" else picture
        picture = (picture * 255).round() / 255 if self.lost == "a level" else picture
        return picture, (index + (self.lost == "labels")) % 10


def probed(lost=""):
    seen = LoaderSeen()
    probe(DataLoader(Noise(lost), 8 if lost == "size" else 16, shuffle=lost != "shuffle"), iter, seen, lost)
    return seen


@pytest.fixture(scope="module")
def usual():
    with torch.random.fork_rng(devices=[]):
        return probed()


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("flip", "an augmentation is lost"),
        ("a rare step", "drawn many times differ"),
        ("labels", "part 2 of a batch holds other values"),
        ("shuffle", "not chosen or shuffled in the same way"),
        ("size", "a batch has 8 samples, not 16"),
    ],
)
def test_a_change_to_the_batches_distribution_shows(usual, lost, words):
    assert words in verdict_on_batches(usual, probed(lost)).reason


def test_other_draws_and_other_rounding_do_not(usual):
    assert verdict_on_batches(usual, probed("a level")) is None


def test_a_change_between_epochs_must_reach_the_batches():
    def given(growth):
        seen = probed(f"growth {growth}")
        for epoch in range(1, 5):
            for _ in range(16):
                seen.given.append(described(torch.rand(16, 20) * growth**epoch, [0] * 16))
                seen.given[-1].epoch = epoch
        return seen

    assert "the batches from epoch" in verdict_on_batches(given(1.1), given(1.0)).reason


def test_samples_that_cannot_be_drawn_again_are_unchecked():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.rand(64, 3))

    probe(DataLoader(Stream(), 4), iter, seen := LoaderSeen(), "")
    assert verdict_on_batches(seen, seen).results == "unchecked"
