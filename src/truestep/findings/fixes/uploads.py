"""Uploading from pinned memory, without blocking."""

from collections.abc import Sequence

from truestep.analysis.code.loaders import made_by_trainer
from truestep.analysis.code.reach import is_shared
from truestep.analysis.code.trainer_calls import trainer_of
from truestep.analysis.profile import LoopProfile
from truestep.findings.fixes.editing import fix, sketch
from truestep.findings.fixes.loaders import LoaderCall
from truestep.findings.fixes.trainers import NON_BLOCKING, set_training_arguments
from truestep.findings.fixes.waits import non_blocking
from truestep.findings.model import Fix


def pin_and_release(loop: LoopProfile, stacks: Sequence[int], pins: bool) -> Fix:
    """`stacks` are those of the uploads. `pins` says that their memory is pageable."""
    advice = "Upload from pinned memory, without blocking." if pins else "Upload without blocking."
    if made_by_trainer(loop):
        options = {"dataloader_pin_memory": "True"} if pins else {}
        return set_training_arguments(loop, advice, options | NON_BLOCKING)
    # Lightning's own uploads do not block.
    stacks = [each for each in stacks if not (trainer_of(loop) and loop.stacks.frame(each) == loop.frame)]
    found = [non_blocking(loop, stack) for stack in stacks if _blocks(loop, stack)]
    inserts = list(filter(None, found))
    parts = [fix(advice, *inserts, sure=not any(is_shared(loop, each.line) for each in inserts))]
    if not all(found):
        parts.append(sketch(advice, "x = x.to(device, non_blocking=True)"))
    if pins and (fetching := loop.fetching) and not (fetching.is_ours or fetching.loader.pin_memory):
        parts.insert(0, LoaderCall(fetching, anywhere=True).changed(advice, {"pin_memory": "True"}))
    elif pins:
        parts.insert(0, sketch(advice, "x = x.pin_memory()  # once, or by a DataLoader's `pin_memory=True`"))
    if any(each.sketch for each in parts):
        return Fix(advice, sketch="\n".join(each.code for each in parts if each.code))
    return Fix(advice, sorted(edit for each in parts for edit in each.edits))


def _blocks(loop: LoopProfile, stack: int) -> bool:
    """Whether the host waits for the device there, and not only for the driver's own copy."""
    calls = loop.device_window.calls if loop.device_window else ()
    return any(each.role == "sync" and each.owner.site.stack == stack for each in calls)
