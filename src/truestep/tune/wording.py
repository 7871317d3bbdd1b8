"""Gains and outcomes in words."""

from truestep.errors import InputError
from truestep.text import short_where
from truestep.tune.model import Gain, Results, Trial

RESULTS: dict[Results, str] = {
    "identical": "identical results",
    "rounding": "the same results up to rounding",
    "same-distribution": "other random draws from the same distribution",
    "lower-precision": "results in lower precision",
}


def ratio(value: float) -> str:
    return f"{value:.2f}" if value < 9.995 else f"{value:.1f}"


def times(gain: Gain) -> str:
    return f"{ratio(gain.ratio)} times as fast ({ratio(gain.low)} to {ratio(gain.high)})"


def fault(error: Exception) -> str:
    """One of our own, as a clause."""
    return (
        str(error) if isinstance(error, InputError) else f"truestep failed ({type(error).__name__}: {error})"
    )


def named(name: str, where: str | None) -> str:
    return name + (f" at {short_where(where)}" if where else "")


def outcome(trial: Trial) -> str:
    if trial.kept and trial.gain:
        return f"{ratio(trial.gain.ratio)} times as fast, with {RESULTS[trial.verdict.results]}"
    if trial.gain and trial.verdict.reason:
        return f"{ratio(trial.gain.ratio)} times as fast, but {trial.reason}"
    return trial.reason or ""
