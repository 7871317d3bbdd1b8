"""Find where a batched form's last bits would decide a whole number, as in `resized.long()`."""

from collections.abc import Collection, Sequence

from truestep.loader.tracing.graph import Node
from truestep.loader.tracing.stacking import form_of

# On floats, these sum in another order when batched, or use other instructions.
_ROUNDING = {
    *("sum", "mean", "std", "var", "norm", "cumsum", "softmax", "log_softmax", "matmul", "dot", "normalize"),
    *("pow", "ipow", "power", "exp", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "tanh", "sigmoid"),
    *("avg_pool1d", "avg_pool2d", "adaptive_avg_pool2d", "resize", "resized_crop", "rotate"),
    *("GaussianBlur", "ColorJitter", "Grayscale"),
}
_RESAMPLING = {"interpolate", "Resize", "RandomResizedCrop", "RandomRotation", "RandomAffine"}
_STEPPED = {"floor", "ceil", "round", "rint", "sign", "floordiv", "ifloordiv", "mod", "imod"}


def decisive(nodes: Sequence[Node], about_form: Collection[Node]) -> set[Node]:
    """The nodes that round in their own way, and lead to an integer, a truth value or the like."""
    leading: set[Node] = set()
    for node in reversed(nodes):
        # A transform that ends in bytes may be a grey level off in any case.
        decides = not node.is_step and (node.name in _STEPPED or _is_float(node) is False)
        if node not in about_form and (decides or node in leading):
            leading.update(each for each in node.inputs if _is_float(each) is not False)
    return {node for node in leading if _is_float(node) and _rounds(node)}


def _is_float(node: Node) -> bool | None:
    form = None if node.opaque else form_of(node.example)
    return form.dtype.is_floating_point if form else None


def _rounds(node: Node) -> bool:
    if node.name in _RESAMPLING:
        how = getattr(node.function, "interpolation", None) or node.kwargs.get("mode") or node.args[3:4]
        return bool(how) and "nearest" not in str(how).lower()
    return node.name.rstrip("_") in _ROUNDING
