"""The variables that keep a program's leavings in the shelter, and its trackers quiet."""

from pathlib import Path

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


def variables(scratch: Path, temporary: Path) -> dict[str, str]:
    compiled = scratch / "torchinductor_cache"  # the recorder takes code under such a name for a library's
    return {
        **_QUIET,
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary)),
        "MLFLOW_TRACKING_URI": (temporary / "mlruns").as_uri(),
        "TORCHINDUCTOR_CACHE_DIR": str(compiled),
        "TRITON_CACHE_DIR": str(compiled / "triton"),
        "NUMBA_CACHE_DIR": str(scratch / "numba_cache"),
    }
