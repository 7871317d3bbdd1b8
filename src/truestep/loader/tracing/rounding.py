"""Find where a batched form's last bits would decide a whole number, as in `resized.long()`."""

from collections.abc import Collection, Mapping

from truestep.loader.sources.columns import Form
from truestep.loader.tracing.graph import Node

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


def decisive(forms: Mapping[Node, Form | None], about_form: Collection[Node]) -> set[Node]:
    """The nodes that round in their own way, and lead to an integer, a truth value or the like.

    `forms` has every node, each after its inputs.
    """
    floats = {node for node, form in forms.items() if form and form.dtype.is_floating_point}
    whole = {node for node, form in forms.items() if form} - floats
    leading: set[Node] = set()
    for node in reversed(list(forms)):
        # A transform that ends in bytes may be a grey level off in any case.
        decides = not node.is_step and (node.name in _STEPPED or node in whole)
        if node not in about_form and (decides or node in leading):
            leading.update(each for each in node.inputs if each not in whole)
    return {node for node in leading & floats if _rounds(node)}


def _rounds(node: Node) -> bool:
    if node.name in _RESAMPLING:
        how = getattr(node.function, "interpolation", None) or node.kwargs.get("mode") or node.args[3:4]
        return bool(how) and "nearest" not in str(how).lower()
    return node.name.rstrip("_") in _ROUNDING
