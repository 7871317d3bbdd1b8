"""Running a program so that nothing it writes reaches the user's files, and nothing of it is left."""

import marshal
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any

from truestep.errors import InputError
from truestep.tune.shelter import ways
from truestep.tune.shelter.environment import variables
from truestep.tune.shelter.inside.plan import LANDLOCK, MIRRORED, REDIRECT, Confinement
from truestep.tune.shelter.inside.system import is_within

# A Unix socket's path holds about 104 bytes. Our folders take 30 of them, and multiprocessing's names 32.
_LONGEST_TEMPORARY = 40


class Shelter:
    """A context manager. Entering raises `InputError` where it cannot protect, unless `unprotected`."""

    scratch: Path  # the one folder in which a program's writes last, until the shelter is left
    protects: bool  # False where only `unprotected` let it be entered

    def __init__(self, unprotected: bool = False) -> None:
        self._unprotected = unprotected
        self._runs = 0

    def __enter__(self) -> "Shelter":
        if os.name != "posix":
            raise InputError("truestep tune needs Linux or macOS. On Windows, run it in WSL 2.")
        self._temporary = os.path.realpath(tempfile.gettempdir())
        parent = self._temporary if _suits(self._temporary) or not os.access("/tmp", os.W_OK) else "/tmp"
        self._home = Path(os.path.realpath(parent), f"truestep-{secrets.token_hex(5)}")
        self.scratch = self._home / "scratch"
        self._janitor = _start("janitor", str(self._home), stdout=subprocess.DEVNULL)
        try:
            self._home.mkdir(mode=0o700)
            self.scratch.mkdir()
            self.protects = self._choose_way()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _choose_way(self) -> bool:
        flaws = {}
        for way in ways.in_order():
            self._way = way
            if not (flaw := ways.flaw(way, self.run, self._home)):
                return True
            flaws["Landlock" if way == LANDLOCK else "an overlay"] = flaw
        if not self._unprotected:
            why = "; ".join(f"{way}: {flaw}" for way, flaw in flaws.items()) or "that needs Linux"
            raise InputError(
                f"this system cannot keep the script from changing your files ({why}). "
                "Give --unprotected to let its trials run all the same."
            )
        self._way = LANDLOCK if flaws.get("Landlock") == ways.IN_SHARED_MEMORY else REDIRECT
        return False

    def __exit__(self, *_: object) -> None:
        _finish(self._janitor)

    def run(
        self,
        command: Sequence[str],
        sources: Mapping[Path, bytes],
        output: Path,
        seconds: float,
        environment: Mapping[str, str] = {},
    ) -> int | None:
        """The exit status as `subprocess` gives it, or None if it was killed after `seconds`.

        The program starts in the present folder, with no input. It sees the user's files as they are, but
        for `sources`, and what it writes to them only it sees. Both its streams go to `output`.
        However this ends, Ctrl-C included, no process of the program's is left.
        """
        assert self._janitor.stdin
        self._runs += 1
        private = self._home / str(self._runs)
        (private / "tmp").mkdir(parents=True)
        with output.open("wb") as file:
            plan = Confinement(
                self._way,
                [os.fspath(each) for each in command],
                variables(self.scratch, private, self._way in MIRRORED, environment),
                _stand_ins(sources, private),
                sys.argv[1:],
                os.getcwd(),
                self._temporary,
                str(self.scratch),
                str(private),
                float(seconds),
                file.fileno(),
                self._janitor.stdin.fileno(),
                os.getpid(),
            )
            status = _watch(plan)
        ways.own_up(self._way, output)
        return status


def _suits(folder: str) -> bool:
    """Our paths go into sockets' addresses and shells' lines, and programs copy or clear their project."""
    is_plain = len(folder) <= _LONGEST_TEMPORARY and shlex.quote(folder) == folder
    return is_plain and not is_within(folder, os.getcwd())


def _watch(plan: Confinement) -> int | None:
    warden = _start("warden", stdout=subprocess.PIPE, pass_fds=(plan.output, plan.lifeline))
    assert warden.stdin and warden.stdout
    with warden.stdout:
        try:
            warden.stdin.write(marshal.dumps(tuple(plan)))
            warden.stdin.flush()
            said = warden.stdout.read()
        finally:
            _finish(warden)
    answer: int | str | None = marshal.loads(said) if said else "its warden was killed"
    if isinstance(answer, str):
        raise InputError(f"the script could not be kept from your files: {answer}")
    return answer


def _start(module: str, *arguments: str, **streams: Any) -> "subprocess.Popen[bytes]":
    """In a session of its own, which no signal to our process group reaches."""
    here = os.path.dirname(__file__)
    code = f"import sys; sys.path.append({here!r}); from inside.{module} import main; main()"
    command = [sys.executable, "-I", "-S", *["-B"] * sys.dont_write_bytecode, "-c", code, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **streams)


def _finish(process: "subprocess.Popen[bytes]") -> None:
    """End its input, and wait while it clears up. A further Ctrl-C is raised after that."""
    interrupt = None
    while process.returncode is None:
        try:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.close()
            process.wait()
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt


def _stand_ins(sources: Mapping[Path, bytes], private: Path) -> dict[str, str]:
    """Python and numba know a source by its size and second, so each text gets a second of its own."""
    stand_ins = {}
    # Some bytecode is not checked against its source at all. An empty file makes Python compile again.
    cached = [Path(cache_from_source(path)) for path in sources if path.suffix == ".py"]
    emptied = dict.fromkeys(filter(os.path.isfile, cached), b"")
    for number, (path, text) in enumerate({**emptied, **sources}.items()):
        stand_in = private / f"source{number}"
        stand_in.write_bytes(text)
        with suppress(FileNotFoundError):
            shutil.copymode(path, stand_in)
        second = 10**9 + zlib.crc32(text) % 10**8  # from 2001 to 2004
        os.utime(stand_in, (second, second))
        stand_ins[os.path.realpath(path)] = str(stand_in)
    return stand_ins
