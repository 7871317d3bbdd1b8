"""Builds the library on first use, and keeps it under the hash of what went into it."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
CACHE = Path(__file__).resolve().parents[2] / "build" / "null-gpu"
# torch also opens the driver by this name, and must find this library.
NAME = "libcuda.so.1"
FLAGS = ["-std=c++17", "-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{NAME}", "-Wl,-Bsymbolic"]


class Unavailable(Exception):
    """This machine lacks something that the null GPU needs."""


def cuda_headers():
    """The folder of headers that torch's CUDA 13 wheel brings, and their version."""
    try:
        cupti = metadata.distribution("nvidia-cuda-cupti")
        folder = Path(cupti.locate_file("nvidia/cu13/include"))
        if (folder / "cuda_runtime_api.h").is_file():
            return folder, cupti.version
    except metadata.PackageNotFoundError:
        pass
    raise Unavailable("the null GPU needs the CUDA 13 wheel of torch")


def library(sources=SOURCES, cache=CACHE):
    if sys.platform != "linux":
        raise Unavailable("the null GPU needs Linux")
    headers, version = cuda_headers()
    files = sorted(path for path in sources.rglob("*") if path.suffix in (".cpp", ".h"))
    contents = [version, FLAGS, *((path.name, path.read_bytes()) for path in files)]
    built = cache / hashlib.sha256(repr(contents).encode()).hexdigest()[:16] / NAME
    if built.exists():
        return built
    if not shutil.which("g++"):
        raise Unavailable("the null GPU needs g++")
    built.parent.mkdir(parents=True, exist_ok=True)
    # Several processes may build at once. Each renames a whole file into place.
    with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
        units = [path for path in files if path.suffix == ".cpp"]
        includes = ["-iquote", sources, "-idirafter", sources, "-isystem", headers]
        subprocess.run(["g++", *FLAGS, *includes, *units, "-o", Path(scratch, NAME), "-ldl"], check=True)
        Path(scratch, NAME).replace(built)
    return built
