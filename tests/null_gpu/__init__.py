"""The null GPU: a stand-in for CUDA under torch's own CUDA 13 wheel. Kernels compute nothing, and take time.

docs/development.md says what it shows, what it cannot show, and which variables steer it.
"""

import os

from tests.null_gpu.build import Unavailable, library

__all__ = ["Unavailable", "environment", "in_use", "sleep"]


def environment():
    """This process's variables, changed so that a program started with them has the null GPU."""
    path = str(library())
    preloaded = os.environ.get("LD_PRELOAD", "").removeprefix(path)
    return os.environ | {
        "LD_PRELOAD": f"{path} {preloaded}".strip(),
        "NULL_GPU_LIBRARY": path,
        "TRITON_LIBCUDA_PATH": os.path.dirname(path),
        # Of cuDNN it has only the older interface, and no attention.
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }


def in_use():
    """Whether this process was started on the null GPU."""
    return "NULL_GPU_LIBRARY" in os.environ


def sleep(ms):
    """Queue a kernel that takes this long on the null GPU, and about as long on a card."""
    import torch

    torch.cuda._sleep(int(ms * 1.7e6))
