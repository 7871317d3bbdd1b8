"""Doing one kind of convolution through the FFT."""

import ast
from collections.abc import Mapping

from truestep.analysis.code.reach import is_shared
from truestep.analysis.profile import LoopProfile
from truestep.analysis.views.convolutions import Convolution
from truestep.findings.fixes.editing import Insert, at_top, fix, sketch
from truestep.findings.fixes.rewriting import Rewrite, rewritten
from truestep.findings.model import Fix
from truestep.source import SourceLine, argument, called, calls_in

_HOOKS = ("spectral_norm", "weight_norm", "prune", "register_forward")
_PADDING_MODE = 8  # its position among a convolution layer's arguments


def through_fft(
    loop: LoopProfile, main: Convolution, lines: Mapping[SourceLine, Convolution], alone: bool
) -> Fix:
    """`alone` says that no other kind of convolution runs on those lines, whose code must serve them all."""
    advice = "Convolve through the FFT. The result and its gradients are the same, up to rounding."
    function = fft_source(main, "new__fft_conv")
    calls = {line: _call(line, each) for line, each in lines.items()}
    if alone and all(calls.values()):
        first = {line.file: line for line in sorted(lines, key=lambda line: -line.number)}
        definitions = (at_top(line, f"\n\n{function}\n") for line in first.values())
        # A hook may change a layer's weight, and another caller may need other padding.
        hooked = any(any(loop.source.mentions(word)) for word in _HOOKS)
        sure = not hooked and not any(is_shared(loop, line) for line in lines)
        return fix(advice, *definitions, *filter(None, calls.values()), sure=sure)
    layer = (
        f"conv.forward = lambda x: new__fft_conv(x, conv.weight, conv.bias{pad_argument(main)})  # that layer"
    )
    return sketch(advice, function, *(call or layer for call in calls.values()), at=next(iter(lines)))


def _call(line: SourceLine, convolution: Convolution) -> Insert | None:
    """The user's statement with the call replaced, where it shows which call that is."""
    pad, layers = (
        pad_argument(convolution),
        [call for call in calls_in(line.statement) if _is_layer(line, call)],
    )

    def function(rewrite: Rewrite, node: ast.expr) -> str | None:
        if not isinstance(node, ast.Call) or called(node) != f"conv{len(convolution.kernel)}d":
            return None
        given = [argument(node, *where) for where in enumerate(("input", "weight", "bias"))]
        arguments = ", ".join(rewrite.text(each) for each in given if each)
        return f"new__fft_conv({arguments}{pad})" if given[0] and given[1] else None

    def layer(rewrite: Rewrite, node: ast.expr) -> str | None:
        if node not in layers or not isinstance(node, ast.Call) or len(set(map(called, layers))) > 1:
            return None
        name = rewrite.text(node.func)
        return f"new__fft_conv({rewrite.text(node.args[0])}, {name}.weight, {name}.bias{pad})"

    return (rewritten(line, function) or rewritten(line, layer)) if line.statement else None


def _is_layer(line: SourceLine, call: ast.Call) -> bool:
    """Whether the name that is called is given nothing but torch's convolutions, with padding of zeros."""
    file, name = line.file, ast.unparse(call.func)
    assignments = (node for node in ast.walk(file.tree) if isinstance(node, ast.Assign))
    values = [node.value for node in assignments if name in map(ast.unparse, node.targets)]
    return bool(values and len(call.args) == 1) and all(
        isinstance(value, ast.Call)
        and file.imported(value.func).startswith("torch.nn.Conv")
        and not argument(value, _PADDING_MODE, "padding_mode")
        and all(each.arg for each in value.keywords)
        for value in values
    )


def fft_length(length: int) -> int:
    """The next length that is a power of two times 4, 5, 6 or 7, as in `fft_source`. These transform fast."""
    return length + -length % (1 << max(length.bit_length() - 3, 0))


def pad_argument(convolution: Convolution) -> str:
    """To follow the other arguments in a call of `fft_conv`."""
    pad = tuple(side for pair in reversed(convolution.padding) for side in pair)
    return f", pad={pad}" if any(pad) else ""


def fft_source(convolution: Convolution, name: str = "fft_conv") -> str:
    """A function for convolutions with the same dimensions, groups, stride and type as this one."""
    count = len(convolution.kernel)
    axes, dims = "xyz"[:count], tuple(range(-count, 0))
    narrow = convolution.dtype in ("c10::Half", "c10::BFloat16")  # which the FFT does not take
    wide = ".float()" * narrow
    if convolution.groups == 1:
        mixed = f'torch.einsum("...i{axes},oi{axes}->...o{axes}", a, b)'
    elif convolution.weight[:2] == (convolution.channels, 1):
        mixed = "a * b[:, 0]"
    else:
        split = f"a.unflatten({-count - 1}, ({convolution.groups}, -1))"
        split += f", b.unflatten(0, ({convolution.groups}, -1))"
        mixed = (
            f'torch.einsum("...gi{axes},goi{axes}->...go{axes}", {split}).flatten({-count - 2}, {-count - 1})'
        )
    kept = ", ".join(
        f": x.shape[{dim}] - w.shape[{dim}] + 1" + (f" : {stride}" if stride > 1 else "")
        for dim, stride in zip(dims, convolution.stride, strict=True)
    )
    result = f"y if bias is None else y + bias.view(-1{', 1' * count})"
    return "\n".join(
        [
            f"def {name}(x, w, bias=None, pad=(0, 0)):",
            "    x = torch.nn.functional.pad(x, pad)",
            "    # The transform wraps round, so the zeros on one side serve the other too.",
            f"    size = [max(n - min(pad), k, n - k + 1) for n, k in zip(x.shape[{-count}:], w.shape[2:])]",
            "    size = [n + -n % 2 ** max(n.bit_length() - 3, 0) for n in size]",
            f"    a, b = torch.fft.rfftn(x{wide}, size), torch.fft.rfftn(w{wide}, size).conj()",
            f"    y = torch.fft.irfftn({mixed}, size)",
            f"    y = y[..., {kept}]",
            f"    return ({result}).to(x.dtype)" if narrow else f"    return {result}",
        ]
    )
