"""Writing down what the hooks see."""

import sys
from types import CodeType, FrameType
from typing import Any

import torch

from truestep.capture.results.prints import computes, fingerprint, leaves
from truestep.capture.results.seen import Fingerprint, Kind, Look, Seen
from truestep.capture.stacks.frames import frames_from
from truestep.capture.stacks.own_frames import is_ours

_LIBRARIES = ("site-packages", "dist-packages", "<frozen ")
_MOST_PRINTS = 200_000  # which take about 200 MB: a script that makes new models all the time gets there


class Notes:
    def __init__(self, seen: Seen) -> None:
        self.seen = seen
        self.fetching = False  # what a loader calls is no part of the step
        self.frames: dict[CodeType, FrameType] = {}  # the script's, which keep their variables when they end

    def turn(self, kind: Kind, name: str) -> int:
        key = kind, name, 0 if kind == "batch" else self.seen.updates
        turn = self.seen.counts[key]
        self.seen.counts[key] = turn + 1
        return turn

    def take(self, tensor: torch.Tensor, with_rows: bool = False) -> Fingerprint | None:
        if tensor.is_meta or len(self.seen.prints) >= _MOST_PRINTS or self.is_capturing():
            return None
        if not computes(tensor.device):
            self.seen.doubt = f"{tensor.device} computes nothing, so there are no results to compare"
            return None
        return fingerprint(tensor, with_rows)

    def put(self, look: Look, made: Fingerprint | None) -> None:
        if made:
            made.at = len(self.seen.prints)
            self.seen.prints[look] = made

    def note(self, look: Look, value: Any, with_rows: bool = False) -> None:
        for path, tensor in leaves(value):
            self.put(look._replace(path=path), self.take(tensor, with_rows))

    def note_frames(self) -> None:
        for frame in frames_from(sys._getframe(1)):
            file = frame.f_code.co_filename
            if not (is_ours(file) or any(part in file for part in _LIBRARIES)):
                self.frames[frame.f_code] = frame

    def note_grain(self, tensor: torch.Tensor) -> None:
        if tensor.is_floating_point():
            # TF32 has the digits of float16.
            is_cut = tensor.dtype == torch.float32 and tensor.is_cuda and _allows_tf32(tensor)
            grain = torch.finfo(torch.float16 if is_cut else tensor.dtype).eps
            self.seen.grain = max(self.seen.grain, grain)

    @staticmethod
    def is_capturing() -> bool:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _allows_tf32(tensor: torch.Tensor) -> bool:
    if torch.cuda.get_device_capability(tensor.device) < (8, 0):
        return False
    made_by = type(tensor.grad_fn).__name__
    try:
        is_cudnns = "Convolution" in made_by or "Cudnn" in made_by or tensor.ndim > 3
        return bool(torch.backends.cuda.matmul.allow_tf32 or (is_cudnns and torch.backends.cudnn.allow_tf32))
    except RuntimeError:  # the script has set them in the newer way
        return True
