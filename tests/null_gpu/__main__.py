"""Run any command on the null GPU: python -m tests.null_gpu COMMAND [ARGS...]"""

import os
import sys

from tests.null_gpu import Unavailable, environment

if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
    sys.exit(__doc__)
try:
    os.execvpe(sys.argv[1], sys.argv[1:], environment())
except (Unavailable, OSError) as error:
    sys.exit(f"cannot run {sys.argv[1]}: {error}")
