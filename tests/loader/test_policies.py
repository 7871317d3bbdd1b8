"""RandAugment and its relatives: each edit has the library's pixels, and is drawn as the library draws it."""

import gc
import random
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms as v1
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode, autoaugment, v2

from tests.loader.helpers import assert_like_dataloader, cifar, no_warning, pictures
from truestep import Loader
from truestep.loader.sources.columns import Dense, Form, stack, unstack
from truestep.loader.transforms import edits, ops, policies, timm_policies
from truestep.loader.transforms.chain import Pipeline
from truestep.loader.transforms.steps import steps_of

NAMES = {kind: name for name, kind in policies._KINDS.items()}
FORM = Form("pil", (3, 30, 40), torch.uint8)


def images(count, channels=3, size=(23, 37), kind="pil"):
    """Noise of all ranges, down to a single level."""
    data = torch.from_numpy(pictures(count, channels, *size))
    return Dense(data // torch.tensor([1, 2, 7, 256, 1] * count)[:count].view(-1, 1, 1, 1) + 0, kind)


def results(step, column):
    """What was drawn for the step, and what the kernels and torch make of that."""
    column = Dense(column.data.to(torch.uint8), column.kind)
    pipeline = Pipeline([step], column.form)
    assert pipeline.covers == 1, pipeline.stopped_by
    (op,) = pipeline.ops
    drawn = op.sample(np.random.default_rng(0), len(column))
    params = op.encode(drawn).astype(np.float32)
    given = unstack(column.data.clone(), column.kind)
    return given, drawn, pipeline(column.data, params), pipeline.finish(column.data, params)


def assert_close(found, expected, levels, ties=0.0):
    wrong = ((found.int() - stack(expected).data.int()).abs() > levels).flatten(1).double().mean(1)
    assert wrong.max() <= ties, f"image {wrong.argmax()}"


def torchvision_edit(step, image, kind, value):
    magnitude = value - 1 if edits.BRIGHTNESS <= kind <= edits.SHARPNESS else value
    fill = None if step.fill is None else [float(step.fill)] * v1.functional.get_dimensions(image)[0]
    return autoaugment._apply_op(image, NAMES[kind], magnitude, InterpolationMode(step.interpolation), fill)


@pytest.mark.parametrize(("channels", "size"), [(3, (23, 37)), (1, (32, 32)), (3, (2, 1))])
@pytest.mark.parametrize(
    "step",
    [v1.RandAugment(3), v2.TrivialAugmentWide(fill=77), v1.AutoAugment(AutoAugmentPolicy.SVHN, fill=128)],
    ids=lambda step: type(step).__name__,
)
def test_on_pil_images_the_pixels_are_pils(step, channels, size):
    given, drawn, by_kernels, _ = results(step, images(200, channels, size))
    for at, turns in enumerate(drawn.reshape(len(given), -1, 3).tolist()):
        for kind, value, _ in turns:
            given[at] = torchvision_edit(step, given[at], kind, value)
    assert_close(by_kernels, given, 0)


@pytest.mark.parametrize(
    ("kind", "mode"), [("pil", "nearest"), ("pil", "bilinear"), ("pil", "bicubic"), ("tensor", "nearest")]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_each_edit_is_within_a_level_by_kernels_and_by_torch(kind, mode, channels):
    step = v1.TrivialAugmentWide(interpolation=InterpolationMode(mode), fill=9)
    given, drawn, *found = results(step, images(200, channels, kind=kind))
    assert len(set(drawn[:, 0])) == 14
    expected = [torchvision_edit(step, image, *turn[:2]) for image, turn in zip(given, drawn, strict=True)]
    for each in found:
        assert_close(each, expected, 1, ties=0.003 if (kind, mode) != ("pil", "nearest") else 0)


@pytest.mark.parametrize("kind", ["pil", "tensor"])
@pytest.mark.parametrize("version", [v1, v2])
def test_single_edits(version, kind):
    steps = [version.RandomInvert(1), version.RandomEqualize(1), version.RandomAutocontrast(1)]
    steps += [version.RandomPosterize(3, 1), version.RandomSolarize(99.5, 1), version.RandomSolarize(0, 0)]
    for step in [*steps, version.RandomAdjustSharpness(2.5, 1)]:
        given, _, *found = results(step, images(5, kind=kind))
        for each in found:
            assert_close(each, list(map(step, given)), 1)


def assert_same_frequencies(found, expected):
    counts = Counter(found), Counter(expected)
    assert set(counts[1]) <= set(counts[0])
    table = [[count[key] for key in counts[0]] for count in counts]
    assert stats.chi2_contingency(table).pvalue > 0.001


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide", "AutoAugment"])
def test_edits_are_drawn_as_torchvision_draws_them(monkeypatch, version, name):
    step = getattr(version, name)(**{"TrivialAugmentWide": {"num_magnitude_bins": 4}}.get(name, {}))
    (op,) = Pipeline([step], FORM).ops
    drawn = op.sample(np.random.default_rng(0), 20000).reshape(20000, -1, 3).tolist()
    found = [[(NAMES[kind], round(value, 3)) for kind, value, _ in turns if kind] for turns in drawn]

    def record(image, name, magnitude, **_):
        value = 1 + magnitude if edits.BRIGHTNESS <= policies._KINDS[name] <= edits.SHARPNESS else magnitude
        value = (
            int(value) if "Translate" in name else value * (255 if (name, version) == ("Solarize", v2) else 1)
        )
        expected[-1] += [(name, round(value, 3))] * (name != "Identity")
        return image

    monkeypatch.setattr(autoaugment, "_apply_op", record)
    monkeypatch.setattr(step, "_apply_image_or_video_transform", record, raising=False)
    torch.manual_seed(0)
    expected, image = [], unstack(torch.zeros(1, *FORM.shape, dtype=torch.uint8), "pil")[0]
    for _ in range(800):
        expected.append([])
        step(image)
    for view in (len, lambda turns: tuple(turns[:1]), lambda turns: tuple(name for name, _ in turns[-2:])):
        assert_same_frequencies(map(view, found), map(view, expected))


def test_a_loader_draws_for_each_sample():
    dataset = cifar(v1.Compose([v1.RandAugment(), v1.ToTensor()]))
    with no_warning():
        images, _ = next(iter(Loader(dataset, 64, sampler=[0] * 64)))
    assert len(images.unique(dim=0)) > 40


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor(), v2.RandAugment()],
        [v1.PILToTensor(), v1.RandAugment(interpolation=InterpolationMode.BILINEAR)],
    ],
)
def test_what_pils_formulas_do_not_cover_is_left_to_torchvision(steps):
    with pytest.warns(UserWarning, match="RandAugment has no batched form"):
        assert_like_dataloader(cifar(v1.Compose(steps)), shuffle=False)


def test_a_patched_class_is_not_taken_for_torchvisions(monkeypatch):
    monkeypatch.setattr(v1.RandAugment, "forward", lambda self, image: image.effect_spread(0))
    with pytest.warns(UserWarning, match="RandAugment"):
        assert_like_dataloader(cifar(v1.Compose([v1.RandAugment(), v1.ToTensor()])))


@pytest.fixture(scope="module")
def timm():
    return pytest.importorskip("timm.data")


def timm_step(timm, config, **settings):
    make = timm.rand_augment_transform if config.startswith("rand") else timm.auto_augment_transform
    return make(config, {"img_mean": (10, 120, 250), **settings})


def timm_value(name, value):
    return value * {"translate_x_rel": -40, "translate_y_rel": -30}.get(name, 1)


@pytest.mark.parametrize("config", ["rand-m7-n1-mstd4-inc1", "rand-m5-n1-mstd101-mmax20"])
def test_timms_edits_have_timms_pixels(timm, config):
    step = timm_step(timm, config)
    functions = {timm_policies._KINDS[op.aug_fn.__name__]: op.aug_fn for op in step.ops}
    given, drawn, *found = results(step, images(300, size=(30, 40)))
    for at, (kind, value, radius) in enumerate(drawn.tolist()):
        if function := functions.get(kind):
            value = int(value) if kind >= edits.POSTERIZE else value / timm_value(function.__name__, 1)
            values = [value] * (kind < edits.AUTOCONTRAST)
            given[at] = function(given[at], *values, resample=int(radius) + 1, fillcolor=(10, 120, 250))
    assert len(set(drawn[:, 0])) == 16 and set(drawn[:, 2]) == {1, 2}
    for each in found:
        assert_close(each, given, 1, ties=0.003)


@pytest.mark.parametrize("config", ["rand-m9-mstd0.5-inc1", "rand-m6-n3-mstd101", "original-mstd0.5", "v0"])
def test_timms_edits_are_drawn_as_timm_draws_them(timm, config):
    step, expected = timm_step(timm, config), []
    (op,) = Pipeline([step], FORM).ops
    found = op.sample(np.random.default_rng(0), 20000).reshape(-1, 3)
    for each in getattr(step, "ops", None) or [op for sequence in step.policy for op in sequence]:
        each.aug_fn = lambda image, value=0, name=each.aug_fn.__name__, **_: expected.append(
            (timm_policies._KINDS[name], timm_value(name, value))
        )
    random.seed(0), np.random.seed(0)
    for _ in range(2000):
        step(None)
    skipped = [edits.IDENTITY] * (2000 * op.policy.turns - len(expected))
    assert_same_frequencies(found[:, 0], [kind for kind, _ in expected] + skipped)
    for kind in {kind for kind, _ in expected}:
        theirs = np.round([value for other, value in expected if other == kind], 6)
        assert stats.ks_2samp(found[found[:, 0] == kind, 1].round(6), theirs, method="asymp").pvalue > 0.0001


def test_timms_training_transform_is_batched_with_timms_statistics(timm):
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "random", "re_mode": "pixel"}
    transform = timm.create_transform(16, is_training=True, re_prob=0.25, **options)
    column = images(1, size=(24, 20))
    column = Dense(column.data.to(torch.uint8).sort(2).values.expand(1500, -1, -1, -1), "pil")
    pipeline = Pipeline(steps_of(transform), column.form)
    assert pipeline.covers == len(transform.transforms), pipeline.stopped_by
    found = pipeline(column.data, ops.draw(pipeline.ops, np.random.default_rng(0), len(column)))
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    expected = torch.stack(list(map(transform, unstack(column.data[:500], "pil"))))
    for view in (lambda x: x.mean((1, 2, 3)), lambda x: x.std((1, 2, 3)), lambda x: x.flatten(1).amax(1)):
        assert stats.ks_2samp(view(found), view(expected), method="asymp").pvalue > 0.001


def test_starting_numba_leaves_no_collection_for_a_later_step():
    from truestep.loader.kernels import driver, intrinsics

    intrinsics._collect_once.cache_clear()
    full = gc.get_stats()[2]["collections"]
    intrinsics.compiled.__wrapped__(driver.drive)
    assert gc.get_stats()[2]["collections"] > full
