"""Which findings `truestep tune` may try."""

from truestep.findings.model import Finding

COMPILING = ("compile", "cuda-graphs")
_LOWER_PRECISION = ("mixed-precision", "tf32", "float64")
_HYPERPARAMETERS = ("evaluation-batch", "small-batch")


def may_try(finding: Finding) -> bool:
    return bool(finding.fix.edits) and not finding.changes_results and finding.id not in _HYPERPARAMETERS


def is_lower_precision(finding: Finding) -> bool:
    """Whether it may be tried with `--lower-precision`."""
    return bool(finding.fix.edits) and finding.id in _LOWER_PRECISION
