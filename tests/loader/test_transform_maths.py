"""With its parameters fixed, each transform gives what torchvision gives, by the kernels and by torch."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from tests.loader.helpers import pictures
from truestep.loader.kernels import program
from truestep.loader.sources.columns import Dense, stack, unstack
from truestep.loader.transforms import ops, torch_path
from truestep.loader.transforms.chain import Pipeline
from truestep.loader.transforms.steps import steps_of

COUNT = 3
seeded = settings(derandomize=True, max_examples=45, deadline=None, database=None, phases=[Phase.generate])
versions = st.sampled_from([v1, v2])
sides = st.one_of(st.integers(1, 12), st.integers(1, 70))
# torch's antialiased resize of floats to a width of 1 is wrong, so it is no reference.
sizes = st.tuples(sides, sides.filter(lambda width: width > 1))
seeds = st.integers(0, 2**16)
resizers = st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic"]).map(InterpolationMode)
warpers = st.sampled_from([InterpolationMode.NEAREST, InterpolationMode.BILINEAR])
pad_modes = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
paddings = st.one_of(st.integers(0, 5), *(st.tuples(*[st.integers(0, 5)] * n) for n in (1, 2, 4)))


@st.composite
def images(draw, channels=(1, 2, 3, 4), dtypes=(torch.uint8, torch.float32), least=1, kind="tensor"):
    shape = COUNT, draw(st.sampled_from(channels)), max(least, draw(sides)), max(least, draw(sides))
    generator = torch.Generator().manual_seed(draw(seeds))
    data = torch.rand(shape, generator=generator)
    if draw(st.booleans()):  # few levels, so that channels tie and some pixels are grey
        data = (data * 3).round() / 3
    if draw(st.sampled_from(dtypes)) == torch.uint8:
        data = (data * 255).round().to(torch.uint8)
    layout = draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 2, 1)]))
    return Dense(data.permute(layout).contiguous().permute(np.argsort(layout).tolist()), kind)


coloured = images(channels=(1, 3))
pil_images = images(channels=(1, 3), dtypes=(torch.uint8,), kind="pil")


def functional(version):
    return version.functional


def check(transform, column, reference=None, *, seed=0, levels=1, atol=1e-5, ties=0.0):
    """`reference(image, parameters)` is given what the last operation drew for that image."""
    steps = steps_of(transform)
    pipeline = Pipeline(steps, column.form)
    assert pipeline.covers == len(steps), pipeline.stopped_by
    rng = np.random.default_rng(seed)
    drawn = [op.sample(rng, COUNT) if op.width else np.empty((COUNT, 0)) for op in pipeline.ops]
    encoded = [op.encode(sampled) for op, sampled in zip(pipeline.ops, drawn, strict=True)]
    params = np.concatenate([np.empty((COUNT, 0)), *encoded], axis=1).astype(np.float32)
    original = column.data.clone()
    expected = stack(
        [
            reference(image, drawn[-1][at].tolist() if drawn else []) if reference else transform(image)
            for at, image in enumerate(unstack(column.data.clone(), column.kind))
        ]
    )
    assert pipeline.after == expected.form
    by_torch = pipeline.finish(pipeline.view(column.data), params)
    for path, found in (("kernels", pipeline(column.data, params)), ("torch", by_torch)):
        assert (found.shape, found.dtype) == (expected.data.shape, expected.data.dtype)
        errors = (found.double() - expected.data.double()).abs()
        wrong = ~(errors <= (atol if found.is_floating_point() else levels))
        assert wrong.double().mean() <= ties, (
            f"{path}: off by {errors.max()} for {transform} on {column.form}"
        )
    assert torch.equal(column.data, original)
    return pipeline


def fills(column, version):
    one = st.integers(0, 255) if column.data.dtype == torch.uint8 else st.floats(-1, 1, width=32)
    each = st.tuples(*[one] * column.data.shape[1])
    return st.one_of(one, each) if version is v2 or column.kind == "pil" else one


@seeded
@given(versions, st.one_of(images(), pil_images), st.sampled_from(["Horizontal", "Vertical"]), seeds)
def test_flips(version, column, direction, seed):
    flip = getattr(version, f"Random{direction}Flip")
    check(flip(), column, lambda image, drawn: flip(p=drawn[0])(image), seed=seed, levels=0, atol=0)


@seeded
@given(versions, st.one_of(images(least=6), pil_images), paddings, pad_modes, st.data())
def test_pad(version, column, padding, mode, data):
    fill = data.draw(fills(column, version)) if mode == "constant" else 0
    check(version.Pad(padding, fill, mode), column, levels=0, atol=0)


@seeded
@given(versions, st.one_of(images(), pil_images), sides, sides)
def test_center_crop_pads_where_the_image_is_smaller(version, column, height, width):
    check(version.CenterCrop((height, width)), column, levels=0, atol=0)


@seeded
@given(images(), st.tuples(*[st.integers(0, 40)] * 4), sides, sides)
def test_a_crop_may_fall_partly_or_wholly_in_the_padding(column, padding, height, width):
    check(v2.Compose([v2.Pad(padding, fill=1), v2.CenterCrop((height, width))]), column, levels=0, atol=0)


@seeded
@given(versions, images(least=6), st.none() | paddings, pad_modes, st.booleans(), seeds, st.data())
def test_random_crop(version, column, padding, mode, if_needed, seed, data):
    size = [data.draw(st.integers(1, side + 4 * if_needed)) for side in column.data.shape[2:]]
    assume(not (if_needed and mode in ("reflect", "symmetric") and min(column.data.shape[2:]) < 10))
    fill = data.draw(fills(column, version)) if mode == "constant" else 0
    crop = version.RandomCrop(size, padding, if_needed, fill, mode)

    def reference(image, drawn):
        corner = [int(value) for value in drawn] or [0, 0]
        if version is v1:
            fixed = type("Fixed", (v1.RandomCrop,), {"get_params": lambda *_: (*corner, *size)})
            return fixed(size, padding, if_needed, fill, mode)(image)
        make, apply = (
            (crop.make_params, crop.transform)
            if hasattr(crop, "make_params")
            else (crop._get_params, crop._transform)
        )
        return apply(image, {**make([image]), "top": corner[0], "left": corner[1]})

    check(crop, column, reference, seed=seed, levels=0, atol=0)


@seeded
@given(versions, images(), st.integers(2, 70) | sizes, resizers, st.booleans())
def test_resize(version, column, size, mode, antialias):
    check(version.Resize(size, mode, antialias=antialias), column)


@seeded
@given(versions, images(least=14), st.integers(10, 30), st.integers(1, 20))
def test_resize_keeps_to_max_size(version, column, size, more):
    check(version.Resize(size, max_size=size + more), column)


@seeded
@given(versions, pil_images, sizes, resizers | st.just(InterpolationMode.LANCZOS))
def test_resize_of_pil_images_is_exactly_pils(version, column, size, mode):
    check(version.Resize(size, mode), column, levels=0)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
@pytest.mark.parametrize("size", [(224, 224), (401, 613)])
def test_resize_keeps_its_precision_on_large_images(monkeypatch, size, mode, antialias):
    monkeypatch.setattr(torch_path, "_MOST_TERMS", 1 << 19)  # as if the batch were large too
    column = Dense(torch.rand(COUNT, 1, 375, 500, generator=torch.Generator().manual_seed(0)), "tensor")
    check(v2.Resize(size, mode, antialias=antialias), column)


@seeded
@given(versions, st.one_of(images(), pil_images), sizes, resizers, st.booleans(), seeds)
def test_random_resized_crop(version, column, size, mode, antialias, seed):
    antialias |= column.kind == "pil"

    def reference(image, box):
        return functional(version).resized_crop(image, *map(int, box), list(size), mode, antialias)

    crop = version.RandomResizedCrop(size, interpolation=mode, antialias=antialias)
    check(crop, column, reference, seed=seed, levels=int(column.kind != "pil"))


def warp_tolerance(mode):
    """torchvision's grid comes from a matrix product, which rounds differently where BLAS fuses its sums."""
    rows, weights = torch.rand(1, 999, 3), torch.rand(1, 3, 2)
    x, y, z = (rows.unsqueeze(3) * weights).unbind(2)
    atol = 1e-5 if torch.equal(rows.bmm(weights), x + y + z) else 1e-4
    return {"atol": atol, "ties": 0.002 if mode == InterpolationMode.NEAREST else 0}


centers = st.none() | st.lists(st.integers(0, 20), min_size=2, max_size=2)


@seeded
@given(versions, images(), st.floats(0, 180), warpers, centers, seeds, st.data())
def test_random_rotation(version, column, degrees, mode, center, seed, data):
    fill = data.draw(fills(column, v2) | st.none() if version is v2 else fills(column, v2))

    def reference(image, drawn):
        as_list = list(fill) if isinstance(fill, tuple) else fill
        return functional(version).rotate(image, -drawn[0], mode, center=center, fill=as_list)

    rotation = version.RandomRotation(degrees, mode, center=center, fill=fill)
    check(rotation, column, reference, seed=seed, **warp_tolerance(mode))


@seeded
@given(versions, images(), warpers, centers, st.sampled_from([None, 20, (-5, 30, -20, 10)]), seeds, st.data())
def test_random_affine(version, column, mode, center, shear, seed, data):
    fill = data.draw(fills(column, v2))

    def reference(image, drawn):
        angle, dx, dy, scale, *shears = drawn
        as_list = list(fill) if isinstance(fill, tuple) else fill
        return functional(version).affine(image, angle, [dx, dy], scale, shears, mode, as_list, center)

    affine = version.RandomAffine(40, (0.2, 0.3), (0.6, 1.5), shear, mode, fill, center)
    check(affine, column, reference, seed=seed, **warp_tolerance(mode))


@pytest.mark.parametrize("version", [v1, v2])
def test_rotation_keeps_its_precision_on_large_images(version):
    column = Dense(torch.rand(COUNT, 1, 224, 300, generator=torch.Generator().manual_seed(0)), "tensor")
    mode = InterpolationMode.BILINEAR
    check(version.RandomRotation((33, 33), mode), column, **warp_tolerance(mode))


@settings(seeded, max_examples=30)
@given(versions, pil_images, st.sampled_from(["bilinear", "bicubic"]), centers, seeds, st.data())
def test_smooth_warps_of_pil_images_have_pils_sharp_edge(version, column, mode, center, seed, data):
    mode, fill, tools = InterpolationMode(mode), data.draw(st.integers(0, 255)), functional(version)

    def rotated(image, drawn):
        return tools.rotate(image, -drawn[0], mode, center=center, fill=fill)

    def mapped(image, drawn):
        return tools.affine(image, drawn[0], drawn[1:3], drawn[3], drawn[4:], mode, fill, center)

    check(version.RandomRotation(180, mode, center=center, fill=fill), column, rotated, seed=seed)
    check(version.RandomAffine(40, (0.2, 0.3), (0.6, 1.5), 20, mode, fill, center), column, mapped, seed=seed)


@pytest.mark.parametrize("shift", [-0.31, 0.003, 0.5])
def test_hue_on_pil_images_is_exactly_pils(shift):
    column = Dense(torch.from_numpy(pictures(COUNT, 3, 300, 300)), "pil")
    check(v1.ColorJitter(hue=(shift, shift)), column, levels=0)


@seeded
@given(versions, coloured | pil_images, st.tuples(*[st.sampled_from([0, 0.1, 0.5])] * 4), seeds)
def test_color_jitter(version, column, amounts, seed):
    def reference(image, drawn):
        for which in map(int, drawn[:4]):
            if amounts[which] and (which < 2 or column.data.shape[1] == 3):
                name = ("brightness", "contrast", "saturation", "hue")[which]
                image = getattr(functional(version), f"adjust_{name}")(image, drawn[4 + which])
        return image

    check(version.ColorJitter(*amounts), column, reference, seed=seed, levels=int(column.kind != "pil"))


@seeded
@given(versions, st.one_of(coloured, pil_images), st.sampled_from([1, 3]))
def test_grayscale(version, column, channels):
    assume(version is v2 or column.kind == "pil" or column.data.shape[1] >= channels)
    check(version.Grayscale(channels), column, levels=int(column.kind != "pil"))


@seeded
@given(versions, st.one_of(coloured, pil_images), seeds)
def test_random_grayscale(version, column, seed):
    def reference(image, drawn):
        return version.RandomGrayscale(drawn[0] if drawn else 1)(image)

    check(version.RandomGrayscale(0.5), column, reference, seed=seed)


@seeded
@given(versions, images(), seeds, st.data())
def test_random_erasing(version, column, seed, data):
    value = data.draw(fills(column, v2))

    def reference(image, drawn):
        values = torch.tensor(value, dtype=torch.float32).view(-1, 1, 1)
        return functional(version).erase(image, *map(int, drawn[:4]), values)

    check(version.RandomErasing(0.8, value=value), column, reference, seed=seed, levels=0, atol=0)


@seeded
@given(versions, pil_images, st.data())
def test_to_tensor_and_normalize_are_exact(version, column, data):
    numbers = st.lists(st.floats(0.01, 4), min_size=column.data.shape[1], max_size=column.data.shape[1])
    normalize = version.Normalize(data.draw(numbers), data.draw(numbers))
    starts = [
        [v1.ToTensor()],
        [version.PILToTensor(), version.ConvertImageDtype(torch.float32)],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
        [v2.ToImage(), v2.ToDtype(torch.float32), v2.ToPureTensor()],
    ]
    start = data.draw(st.sampled_from(starts))
    check(version.Compose(start), column, atol=0)
    check(version.Compose([*start, normalize]), column, atol=0)
    check(version.Compose([*start, v2.RandomVerticalFlip(1), normalize]), column, atol=0)


@seeded
@given(images(), st.sampled_from([torch.uint8, torch.int16, torch.float16, torch.float32, torch.float64]))
def test_dtype_conversions(column, dtype):
    for convert in (v1.ConvertImageDtype(dtype), v2.ToDtype(dtype, scale=True), v2.ToDtype(dtype)):
        check(convert, column, levels=0, atol=0)


@seeded
@given(images(channels=(1, 3)), st.booleans())
def test_numpy_images_are_read_channels_last(column, flat):
    arrays = Dense(column.data[:, 0] if flat else column.data.movedim(1, 3), "array")
    for convert in (v1.ToTensor(), v2.ToImage(), v1.ToPILImage()):
        check(convert, arrays, levels=0, atol=0)


@seeded
@given(versions, images(channels=(3,), least=4), seeds)
def test_random_apply_runs_all_of_its_transforms_or_none(version, column, seed):
    inner = [version.RandomHorizontalFlip(1), version.Pad(2), version.CenterCrop(column.data.shape[2:])]
    inner.append(version.ColorJitter(brightness=(0.5, 0.5)))

    def reference(image, drawn):
        return version.Compose(inner)(image) if drawn[0] else image

    check(version.RandomApply(inner), column, reference, seed=seed)


@pytest.mark.parametrize("version", [v1, v2])
def test_float64_images_go_by_the_torch_path(version):
    column = Dense(torch.rand(COUNT, 3, 9, 11, dtype=torch.float64), "tensor")
    steps = [version.RandomRotation((9, 9), InterpolationMode.BILINEAR), version.Resize(13), version.Pad(1)]
    steps += [version.ColorJitter(hue=(0.2, 0.2)), version.Grayscale(), version.Normalize([0.5], [0.3])]
    assert check(version.Compose(steps), column).program is None


@pytest.mark.parametrize("size", [(1, 1), (9, 11)])
def test_batches_that_are_written_past_the_cache_are_the_same(monkeypatch, size):
    monkeypatch.setattr(program, "_OUTGROWS_CACHE", 0)
    monkeypatch.setattr(program, "_STREAMS_SLOWLY", False)
    check(v1.ToTensor(), Dense(torch.from_numpy(pictures(COUNT, 3, *size)), "pil"), atol=0)


def test_images_with_no_channel_dimension_can_be_flipped_and_cropped():
    column = Dense(torch.rand(COUNT, 9, 11), "tensor")
    check(v1.Compose([v1.RandomHorizontalFlip(1), v1.Pad(2), v1.CenterCrop(7)]), column)


@pytest.mark.parametrize("path", ["kernels", "torch"])
def test_erasing_with_noise_fills_the_box_with_fresh_normal_values(path):
    data = torch.full((400, 3, 24, 24), 9.0)
    pipeline = Pipeline([v2.RandomErasing(1, value="random")], Dense(data, "tensor").form)
    params = ops.draw(pipeline.ops, np.random.default_rng(0), len(data))
    run = pipeline if path == "kernels" else pipeline.finish
    found = run(data, params)
    assert (found != 9).sum((1, 2, 3)).tolist() == (3 * params[:, 2] * params[:, 3]).tolist()
    noise = found[found != 9]
    assert abs(noise.mean()) < 0.02
    assert abs(noise.std() - 1) < 0.02
    assert abs((noise.abs() > 2).float().mean() - 0.0455) < 0.005
    assert len(noise.unique()) > 0.98 * len(noise)
    assert torch.equal(run(data, params), found)


@settings(seeded, max_examples=25)
@given(versions, st.one_of(images(least=6), pil_images), st.tuples(*[st.sampled_from([1, 3, 11])] * 2), seeds)
def test_gaussian_blur(version, column, taps, seed):
    assume(max(taps) // 2 < min(column.data.shape[2:]))

    def reference(image, drawn):
        return functional(version).gaussian_blur(image, list(taps), drawn * 2)

    check(version.GaussianBlur(taps), column, reference, seed=seed)


@pytest.mark.parametrize("version", [v1, v2])
def test_random_choice_applies_one_transform_to_each_sample(version):
    options = [
        version.CenterCrop(5),
        version.Compose([version.RandomVerticalFlip(1), version.Resize((5, 5))]),
    ]
    data = torch.rand(1, 3, 9, 11).expand(400, -1, -1, -1)
    pipeline = Pipeline([version.RandomChoice(options, [1, 3])], Dense(data, "tensor").form)
    params = ops.draw(pipeline.ops, np.random.default_rng(0), len(data))
    expected = torch.stack([option(data[0]) for option in options])[(params[:, 0] == 0).astype(int)]
    assert abs(params[:, 0].mean() - 0.25) < 0.06
    torch.testing.assert_close(pipeline(data, params), expected)
    torch.testing.assert_close(pipeline.finish(data, params), expected)
