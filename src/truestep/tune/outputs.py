"""The patch and the JSON, as files."""

import os
from pathlib import Path
from typing import Any

from truestep.capture.process.run_folder import make_run_folder
from truestep.errors import InputError
from truestep.report.files import write_bytes, write_json
from truestep.tune.model import Trial, Tuning

_FORMAT = 1  # of the JSON, whose fields are only ever added to
_DIGITS = 4  # after the point: more are noise


def check_writable(path: Path) -> None:
    """Now, and not after ten minutes of trials."""
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    if nearest == path and (path.is_dir() or path.suffix == ".py"):
        raise InputError(f"cannot write {path}: it is a {'folder' if path.is_dir() else 'Python file'}")
    if nearest != path and not nearest.is_dir():
        raise InputError(f"cannot write {path}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def write_outputs(tuning: Tuning, script: str, patch: Path | None, json_file: Path | None) -> Path:
    """Returns the patch's path. What has no file named for it, or cannot go there, goes to a new folder."""
    folder = None

    def place(name: str) -> Path:
        nonlocal folder
        folder = folder or make_run_folder(None, f"tune-{Path(script).name}")
        return (folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder) / name

    try:
        write_bytes(patch := patch or place("tune.patch"), tuning.patch)
    except InputError as error:
        tuning.warnings.append(f"The patch went to another file: {error}.")
        write_bytes(patch := place("tune.patch"), tuning.patch)
    try:
        write_json(json_file or place("tune.json"), to_dict(tuning, patch))
    except InputError as error:
        tuning.warnings.append(f"The JSON was not saved: {error}.")
    return patch


def to_dict(tuning: Tuning, patch: Path) -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "ending": tuning.ending,
        "before_ms": _rounded(tuning.before_ms),
        "after_ms": _rounded(tuning.after_ms),
        "speedup": _rounded(tuning.gain.ratio),
        "interval": [_rounded(tuning.gain.low), _rounded(tuning.gain.high)],
        "confirmed": bool(tuning.runs),
        "startup_seconds": _rounded(tuning.start_up),
        "break_even_step": tuning.break_even,
        "patch": str(patch),
        "trials": [_trial(each) for each in tuning.trials],
        "warnings": tuning.warnings,
    }


def _trial(trial: Trial) -> dict[str, Any]:
    return {
        "id": trial.finding.id,
        "where": trial.where,
        "kept": trial.kept,
        "speedup": _rounded(trial.gain and trial.gain.ratio),
        "results": trial.verdict.results,
        "reason": trial.reason,
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, _DIGITS)
