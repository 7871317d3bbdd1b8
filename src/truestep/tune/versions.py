"""The user's files with some edits made, in memory, and the patch that would make them so."""

import difflib
import io
import os
import re
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from truestep.analysis.sums import grouped
from truestep.findings.model import Edit
from truestep.tune.model import Dropped

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")  # as Python numbers them
_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f"\\]')


@dataclass(frozen=True, eq=False)
class Version:
    start: Path  # the folder that files are named from
    root: Path  # the folder that a patch is applied in, which can change nothing outside it
    files: Mapping[Path, bytes] = field(default_factory=dict)  # by real path; others are as on disk
    unedited: Mapping[Path, bytes] = field(default_factory=dict)  # the same files, as they were read

    @classmethod
    def on_disk(cls, script: str | None) -> "Version":
        start = Path.cwd().resolve()
        path = Path(script or ".").resolve()
        return cls(start, start if path.is_relative_to(start) else path if path.is_dir() else path.parent)

    def holding(self, names: Iterable[str]) -> "Version":
        """With these files as they are now, so that what the user saves meanwhile is in no trial."""
        paths = (path for path in map(self._path, names) if path.is_file() and path not in self.files)
        new = {path: path.read_bytes() for path in paths}
        return replace(self, files={**self.files, **new}, unedited={**self.unedited, **new})

    def with_edits(self, edits: Sequence[Edit]) -> "Version":
        files = dict(self.files)
        for name, own in grouped((edit.path, edit) for edit in edits).items():
            path = self._path(name)
            if not path.is_relative_to(self.root):
                raise Dropped(f"a patch cannot reach {name}: run tune in a folder that holds it")
            if path not in files:
                raise Dropped(f"{name} is not a file that a patch could change")
            files[path] = _edited(name, files[path], own)
        return replace(self, files=files)

    def unedited_line(self, name: str, line: int) -> int:
        """One of this version's lines, as the user's file numbers it."""
        path = self._path(name)
        old, new = (
            [each.strip() for each in files.get(path, b"").splitlines()]
            for files in (self.unedited, self.files)
        )
        for kind, first, last, start, end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            if start < line <= end:
                # New lines come before the statement that they serve, as a rule.
                return first + line - start if kind == "equal" else max(last - (end - line), first + 1)
        return line

    def changed_on_disk(self) -> list[str]:
        """The files that are no longer as they were read."""
        differing = (
            path for path, text in self.unedited.items() if not path.is_file() or path.read_bytes() != text
        )
        return [os.path.relpath(path, self.start) for path in differing]

    @property
    def patch(self) -> bytes:
        """For `patch -p1` and `git apply`. With no `diff --git`, it applies in a repository's folders too."""
        changed = sorted(path for path, text in self.unedited.items() if self.files[path] != text)
        return b"".join(
            line
            for path in changed
            for line in _diff(
                os.fsencode(path.relative_to(self.root).as_posix()), self.unedited[path], self.files[path]
            )
        )

    def _path(self, name: str) -> Path:
        return (self.start / name).resolve()


def _edited(name: str, content: bytes, edits: Sequence[Edit]) -> bytes:
    """Its encoding and its line endings stay."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    lines = _LINE.findall(content.decode(encoding))
    for edit in sorted(edits, key=lambda edit: -edit.line):
        span = slice(edit.line - 1, edit.line + edit.old.count("\n"))
        if "\n".join(line.rstrip("\r\n") for line in lines[span]) != edit.old:
            raise Dropped(f"{name} is not as it was when it ran")
        ending = _ending(lines[span.start]) or _ending(lines[0]) or "\n"
        lines[span] = [edit.new.replace("\n", ending) + _ending(lines[span][-1])]
    try:
        return "".join(lines).encode(encoding)
    except UnicodeEncodeError:
        raise Dropped(f"the encoding of {name} cannot hold it") from None


def _ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _diff(name: bytes, old: bytes, new: bytes) -> Iterator[bytes]:
    before, after = (io.BytesIO(each).readlines() for each in (old, new))
    for line in difflib.diff_bytes(
        difflib.unified_diff, before, after, _heading(b"a/" + name), _heading(b"b/" + name)
    ):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _heading(name: bytes) -> bytes:
    if _NEEDS_QUOTES.search(name):
        return b'"%s"' % _NEEDS_QUOTES.sub(lambda found: b"\\%03o" % ord(found[0]), name)
    return name + b"\t" * (b" " in name)
