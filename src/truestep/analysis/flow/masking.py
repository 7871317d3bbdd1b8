"""Whether padding on the right is seen to have no effect on a step's results. In doubt, it has one."""

import re

from truestep.analysis.flow.actions import Action, Argument, Content
from truestep.analysis.flow.lengths import ATTENTION, Lengths
from truestep.analysis.flow.sizes import ignored_share
from truestep.analysis.operator_sets import PRODUCTS

_MASK, _IS_CAUSAL = 3, 5  # positions among the arguments of attention
_COMPARES = re.compile(r"aten::(eq|ne|gt|ge|lt|le)$")
_TOTALS = ("aten::sum", "aten::all", "aten::any")  # to which masked positions add nothing
# These let a position see others, or where the row ends, whatever a mask says.
_MIXES = re.compile(
    r"conv|pool|rnn|lstm|gru|(batch|instance|group)_norm|fft|flip|roll|sort|topk|upsample|_pack_|nested|pad"
    r"|_transformer_|_native_multi|im2col|unfold"
)


class Masking:
    def __init__(self, lengths: Lengths) -> None:
        self._lengths = lengths
        self._inputs = set(lengths.inputs)  # with all that is made of them and of no weight
        self._masks = {content for content, is_mask in lengths.inputs.items() if is_mask}
        self._masked: set[Content] = set()  # they have met a mask since their last layer
        # A collate function that fills the rows in one by one is no loop over the positions.
        self.holds = all(each.in_fetch for each in lengths.stepped) and all(map(self._add, lengths.given))

    def _add(self, action: Action) -> bool:
        contents = {each.content for each, _ in self._lengths.given[action]}
        is_layer = action.reads_weights or action.name in PRODUCTS
        is_input = contents <= self._inputs and not is_layer
        if is_input:
            self._inputs.update(action.gives)
        if is_input and (contents <= self._masks or _COMPARES.match(action.name)):
            self._masks.update(action.gives)
        elif not is_layer and (contents & self._masks or contents <= self._masked):
            self._masked.update(action.gives)
        results = (each for each in action.gives if each in self._lengths.long and not is_input)
        is_kept = any(each.escapes or not each.ended for each in results)
        return not (is_kept or action.sealed or _MIXES.search(action.name)) and self._ignores(
            action, contents
        )

    def _ignores(self, action: Action, contents: set[Content]) -> bool:
        lengths, name, values = self._lengths, action.name, action.inputs.values
        is_masked = contents <= self._masked | self._masks
        if name == ATTENTION:
            mask = action.argument(_MASK)
            return bool(mask and mask.content in self._masks) or values[_IS_CAUSAL:][:1] == (True,)
        if ignored_share(action, lengths.values):
            return True
        if "softmax" in name:
            return is_masked or not self._runs_along(action, lengths.given[action][0][0])
        if name in ("aten::select", "aten::slice"):  # only what counts from the start stays where it is
            return values[2:3] in ((0,), (1,), (None,)) or not self._runs_along(action, action.arguments[0])
        if not action.gives or any(each in lengths.long for each in action.gives):
            return True
        return name in _TOTALS and is_masked

    def _runs_along(self, action: Action, argument: Argument) -> bool:
        """For an operator whose second argument is a dimension."""
        dimension, shape = next(iter(action.inputs.values[1:]), None), argument.shape
        is_known = type(dimension) is int and -len(shape) <= dimension < len(shape)
        return not is_known or shape[dimension] in self._lengths.sizes  # type: ignore[index]
