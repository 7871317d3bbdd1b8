"""What `truestep run` was given in place of a script: an installed command, a launcher, or Python itself.

An installed Python command is run. For the rest, the error gives the command that works.
"""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import MAGIC_NUMBER

from truestep.capture.process.script import Target, find_package
from truestep.errors import InputError

# Commands and modules that start ranks. Each is listed with the option by which it takes a module.
_LAUNCHERS = {
    "torchrun": "-m",
    "torch.distributed.run": "-m",
    "torch.distributed.launch": "-m",
    "accelerate launch": "-m",
    "accelerate-launch": "-m",
    "accelerate.commands.launch": "-m",
    "accelerate.commands.accelerate_cli launch": "-m",
    "deepspeed": "--module",
    "ds": "--module",
    "deepspeed.launcher.runner": "--module",
}
_AS_MODULE, _AS_COMMAND = ("-m", "--module"), ("--no-python", "--no_python")
_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?|\$\{?PYTHON\w*(:-\w+)?\}?")
_ENTRY_POINT = re.compile(rb"(?ms)^\s*from ([\w.]+) import (\w+)$.*\bsys\.exit\(\2[\w.]*\(\)\)\s*\Z")
_LONGEST_STUB = 2048  # bytes: an installer writes about ten lines


class IsLauncher(InputError):
    """The command starts the program that was meant."""


def resolve(target: Target, options: Sequence[str], verb: str = "run") -> Target:
    """What to run for `target`. `verb` and `options` are truestep's, for the command in the error."""
    name, args = target.name, list(target.args)
    rewriter = _CommandRewriter([verb, *map(shlex.quote, options)], _is_runnable, shlex.quote)
    if target.module:
        if _launcher([name, *args]):
            raise _launcher_first(rewriter.for_command([_python(), "-m", name, *args]))
        return target
    path = _locate(name)
    is_own_script = path == name and not _is_foreign(path) and not entry_point_of(path)
    if is_own_script:
        return target
    if _launcher([name, *args]):
        raise _launcher_first(rewriter.for_command([name, *args]))
    if _PYTHON.fullmatch(os.path.basename(name)):
        if command := rewriter.for_command([name, *args]):
            raise InputError(f"put the interpreter first: {command}")
        path = name if path == name else None
    if path is None:
        return target
    if module := entry_point_of(path):
        if module.partition(".")[0] == "truestep":
            raise InputError(f"cannot run {name}: it is truestep itself")
        if not find_package(module.partition(".")[0]) and (python := _interpreter(path)):
            command = rewriter.for_command([python, path, *args])
            raise InputError(f"{name} belongs to another Python. Install truestep there, and run: {command}")
    if module or not _is_foreign(path):
        return replace(target, name=path)
    if command := rewriter.for_command([name, *args]):
        raise _launcher_first(command)
    raise InputError(f"cannot run {name}: it is not a Python program{_edit_for(path, rewriter.run)}")


def entry_point_of(path: str) -> str | None:
    """The module that a command written by pip, or by any other installer, calls."""
    if path.endswith(".py") and os.path.dirname(os.path.abspath(path)) != sysconfig.get_path("scripts"):
        return None
    head = _head(path)
    found = head.startswith(b"#!") and len(head) < _LONGEST_STUB and _ENTRY_POINT.search(head)
    return found[1].decode() if found else None


def _launcher_first(command: str | None) -> IsLauncher:
    if command is None:
        return IsLauncher(
            "found no script among the launcher's arguments. The launcher comes first, as in: "
            "torchrun [ITS OPTIONS] -m truestep run [OPTIONS] SCRIPT"
        )
    return IsLauncher(f"put the launcher first: {command}")


@dataclass
class _CommandRewriter:
    """Rewrites a command so that truestep runs inside it."""

    run: list[str]  # `run` and its options, quoted
    is_runnable: Callable[[str, str], bool]  # takes a word, and "script", "module" or "command"
    quote: Callable[[str], str]

    def for_command(self, words: list[str]) -> str | None:
        """Whatever comes before Python or a launcher, such as `srun -n 2` or `env A=1`, stays as it is."""
        for index, word in enumerate(words):
            if _launcher(words[index:]):
                return self._launched(words, index)
            if _PYTHON.fullmatch(os.path.basename(word.strip('"'))):
                return self._interpreted(words, index)
        for index, word in enumerate(words[1:], 1):
            if self.is_runnable(word, "command"):
                return self._joined(words[:index], [], words[index:], python=True)
        return None

    def _interpreted(self, words: list[str], python: int) -> str | None:
        index = python + 1
        while index < len(words) and words[index].startswith("-"):
            flags, letter, value = re.split("([mcWX]|$)", words[index], maxsplit=1)
            if letter == "c" or words[index] == "-":
                return None
            if letter == "m":
                start = words[:index] + [flags] * (flags != "-")
                module = [value] * bool(value) + words[index + 1 :]
                if _launcher(module):
                    return self._launched([*start, "-m", *module], len(start) + 1)
                return self._joined(start, ["-m"], ["-m", *module]) if module else None
            index += 2 if letter and not value else 1
        if _launcher(words[index:]) and not words[index].endswith(".py"):
            return self._launched(words, index)
        return self._joined(words[:index], ["-m"], words[index:]) if words[index:] else None

    def _launched(self, words: list[str], launcher: int) -> str | None:
        """The launcher's options may or may not take values, so the script is known by being one."""
        name, form, start = _launcher(words[launcher:]) or "", "script", words[: launcher + 1]
        for index, word in enumerate(words[launcher + 1 :], launcher + 1):
            if word in _AS_MODULE + _AS_COMMAND:
                form = "module" if word in _AS_MODULE else "command"
            elif form == "command" and _PYTHON.fullmatch(os.path.basename(word)):
                return self._interpreted(words, index)
            elif not word.startswith("-") and self.is_runnable(word, form):
                return self._joined(start, [_LAUNCHERS[name]], ["-m"] * (form == "module") + words[index:])
            else:
                start.append(word)
        return None

    def _joined(self, start: list[str], switch: list[str], program: list[str], python: bool = False) -> str:
        switch = [shlex.quote(_python()), "-m"] if python else switch
        return " ".join([*map(self.quote, start), *switch, "truestep", *self.run, *map(self.quote, program)])


def _launcher(words: list[str]) -> str | None:
    first = os.path.basename(words[0]) if words else ""
    return next((name for name in (first, " ".join([first, *words[1:2]])) if name in _LAUNCHERS), None)


def _is_runnable(word: str, form: str) -> bool:
    if form == "module":
        with suppress(InputError):
            Target(word, module=True).check()
            return True
        return False
    if word.endswith((".py", ".pyz", ".pyc")):
        return os.path.exists(word)
    path = _locate(word) if form == "command" or os.path.isfile(word) else None
    return path is not None and (bool(entry_point_of(path)) or b"python" in _shebang(path))


def _edit_for(path: str, run: list[str]) -> str:
    """For a shell script: what to make of its last line that starts Python. Its own quoting is kept."""

    def is_runnable(word: str, form: str) -> bool:
        word = word.strip("\"'")  # the script may change folder, or name one by a variable
        return word.endswith(".py") if form == "script" else _is_runnable(word, form)

    text = _head(path, 1 << 16) if _shebang(path) or _is_shell(path) else b""
    commands: list[tuple[int, str]] = []
    for number, line in enumerate(text.decode(errors="replace").splitlines(), 1):
        if commands and commands[-1][1].endswith("\\"):
            commands[-1] = commands[-1][0], commands[-1][1][:-1] + line
        else:
            commands.append((number, line))
    for number, line in reversed(commands):
        words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", line)
        is_passive = not words or words[0] == "echo" or words[0].startswith("#")
        if not is_passive and (command := _CommandRewriter(run, is_runnable, str).for_command(words)):
            return f". Run it by itself, with its command on line {number} changed to: {command}"
    return f". Where it starts Python, put -m truestep {run[0]} before the script"


def _locate(name: str) -> str | None:
    """A file here wins over a command, as it does for Python."""
    if os.path.exists(name) and not (os.path.isdir(name) and not os.path.exists(f"{name}/__main__.py")):
        return name
    # What is on the PATH may be only a shim, such as pyenv's, for the command beside this Python.
    paths = shutil.which(name), shutil.which(name, path=sysconfig.get_path("scripts"))
    found = [path for path in paths if path]
    return next(filter(entry_point_of, found), found[0]) if found else None


def _python() -> str:
    found = shutil.which("python")
    is_this = found and os.path.dirname(found) == os.path.dirname(sys.executable)
    return "python" if is_this else sys.executable


def _interpreter(path: str) -> str | None:
    """That of an installed command, if it is not this one."""
    python = os.fsdecode(_shebang(path)[2:]).strip()
    is_other = os.path.dirname(python) not in ("", os.path.dirname(sys.executable))
    return python if is_other and _PYTHON.fullmatch(os.path.basename(python)) else None


def _is_foreign(path: str) -> bool:
    """A binary, or a script for another interpreter. A zip or bytecode is Python's."""
    if path.endswith((".py", ".pyc", ".pyz", ".zip")):
        return False
    head = _head(path)
    if shebang := _shebang(path):
        return not re.search(rb"python|\buv\b", shebang) and b"\n'''exec'" not in head
    return _is_shell(path) or (b"\0" in head and not head.startswith((b"PK", MAGIC_NUMBER)))


def _is_shell(path: str) -> bool:
    return path.endswith((".sh", ".bash", ".sbatch", ".slurm"))


def _shebang(path: str) -> bytes:
    head = _head(path)
    return head.partition(b"\n")[0] if head.startswith(b"#!") else b""


def _head(path: str, size: int = _LONGEST_STUB) -> bytes:
    if os.path.isfile(path):  # what is read from a pipe is gone
        with suppress(OSError), open(path, "rb") as file:
            return file.read(size)
    return b""
