import os

import pytest


def skip_outside_ci(reason):
    """Skip for want of something that .ci/run must have."""
    if os.environ.get("TRUESTEP_CI"):
        pytest.fail(reason)
    pytest.skip(reason)
