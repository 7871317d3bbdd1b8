"""The code that `large-kernel-conv` suggests is run, and must do what the convolution did."""

from itertools import product

import pytest
import torch
from torch.nn import functional as F

from truestep.analysis.views.convolutions import Convolution
from truestep.findings.fixes.fft import fft_source, pad_argument

FUNCTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def suggested(x, weight, bias, stride, padding, dtype="double"):
    shapes = x.shape[0], x.shape[1], x.shape[2:], weight.shape
    convolution = Convolution(*shapes, stride, padding, (1,) * len(stride), False, bias is not None, dtype)
    names = {"torch": torch, "x": x, "weight": weight, "bias": bias}
    exec(f"{fft_source(convolution)}\ny = fft_conv(x, weight, bias{pad_argument(convolution)})", names)
    return names["y"]


@pytest.mark.parametrize(
    ("data", "weight", "stride", "padding", "has_bias"),
    [
        ((2, 1, 23, 30), (5, 1, 12, 11), (1, 1), ((5, 6), (5, 5)), False),
        ((2, 3, 21, 21), (4, 3, 11, 11), (1, 1), ((0, 0), (0, 0)), True),
        ((2, 3, 31, 26), (3, 1, 13, 9), (2, 3), ((6, 6), (1, 1)), True),
        ((2, 3, 18, 18), (6, 1, 11, 11), (1, 1), ((5, 5), (5, 5)), False),
        ((1, 4, 17, 19), (6, 2, 12, 12), (1, 1), ((3, 3), (3, 3)), True),
        ((3, 2, 301), (2, 2, 128), (1,), ((64, 64),), True),
        ((1, 2, 9, 10, 11), (3, 2, 5, 5, 6), (1, 1, 2), ((2, 2), (0, 0), (1, 1)), True),
    ],
    ids=["same", "valid", "depthwise-strided", "multiplied", "grouped", "1d", "3d"],
)
def test_results_and_gradients_are_those_of_the_convolution(data, weight, stride, padding, has_bias):
    torch.manual_seed(0)
    shapes = [data, weight, *[weight[:1]] * has_bias]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    x, w, bias = [*leaves, None][:3]
    padded = F.pad(x, [side for pair in reversed(padding) for side in pair])
    expected = FUNCTIONS[len(stride)](padded, w, bias, stride, groups=data[1] // weight[1])
    got = suggested(x, w, bias, stride, padding)
    torch.testing.assert_close(got, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (got, expected)))


def test_no_padding_lets_the_transform_wrap_round_onto_data():
    for length, kernel, left, right in product((1, 4, 7), (1, 3, 6), (0, 1, 3, 8), (0, 2, 3, 9)):
        x, w = torch.rand(1, 1, length).double(), torch.rand(1, 1, kernel).double()
        if length + left + right >= kernel:
            expected = F.conv1d(F.pad(x, (left, right)), w)
            torch.testing.assert_close(suggested(x, w, None, (1,), ((left, right),)), expected)


def test_a_type_that_the_fft_does_not_take_is_widened_and_given_back():
    x, weight = torch.rand(2, 1, 20, 20).bfloat16(), torch.rand(2, 1, 11, 11).bfloat16()
    got = suggested(x, weight, None, (1, 1), ((0, 0), (0, 0)), "c10::BFloat16")
    torch.testing.assert_close(got, F.conv2d(x.float(), weight.float()).bfloat16())
