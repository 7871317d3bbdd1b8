"""The variables that keep a program's leavings in the shelter, and its trackers quiet."""

import os
from collections.abc import Mapping
from pathlib import Path

_STARTUP = Path(__file__).parent / "inside" / "startup"
_QUIET = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MPLBACKEND": "Agg",  # `show` then opens no window, and returns
    "PYTHONBREAKPOINT": "0",
}


def variables(scratch: Path, private: Path, mirrored: bool, given: Mapping[str, str]) -> dict[str, str]:
    temporary = private / "tmp"
    compiled = scratch / "torchinductor_cache"  # the recorder takes code under such a name for a library's
    result = {
        **os.environ,
        **_QUIET,
        "MLFLOW_TRACKING_URI": (temporary / "mlruns").as_uri(),
        "TORCHINDUCTOR_CACHE_DIR": str(compiled),
        "TRITON_CACHE_DIR": str(compiled / "triton"),
        "NUMBA_CACHE_DIR": str(scratch / "numba_cache"),
        "TRUESTEP_MIRRORED": str(private) * mirrored,
    }
    if mirrored:  # where what a compiler or a driver writes cannot be redirected
        result |= dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary))
        result["TORCH_EXTENSIONS_DIR"] = str(compiled / "extensions")
        result["CUDA_CACHE_PATH"] = str(scratch / "cuda_cache")
        result["PYTHONDONTWRITEBYTECODE"] = "1"
    result |= given
    return result | {"PYTHONPATH": os.pathsep.join(filter(None, (str(_STARTUP), result.get("PYTHONPATH"))))}
