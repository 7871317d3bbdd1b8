"""Other programs' arguments, sent to the mirror. They start in it, so new relative paths need no help."""

import os
import re
from os import access, stat
from stat import S_ISREG

from .mirror import CONTENT, NAME, READ, Mirror

# Any path that these are given may be written.
_WRITERS = re.compile(r"cp|mv|rm|rmdir|mkdir|touch|tee|ln|rsync|tar|(un)?zip|g(un)?zip|truncate")
# What a shell would take for one word: in quotes, or up to a character that it treats apart.
_WORD = r"""(["'])(.*?)\1|([^\s"'<>|&;()=`]+)"""
# `find` passes over the mirror's links unless told to follow them. It is told so only where it merely lists.
_FIND, _ACTS = r"(^\s*|[|&;(`]\s*)find\s", r"-delete|-exec|-ok|\b(xargs|rm|mv)\b"
_MOST_COPIED = 1 << 30  # bytes: a larger file is taken to be data that is only read


class Arguments:
    def __init__(self, mirror: Mirror, folder: str = ".") -> None:
        self._mirror, self._folder = mirror, folder

    def of_command(self, command: list[str]) -> list[str]:
        program, *words = command
        name = os.path.basename(program)
        if name.startswith("python"):  # it has this layer too, but opens its script without it
            script = next((word for word in words if word.endswith(".py") or word in ("-m", "-c")), None)
            words = [self._word(word, False) if word is script else word for word in words]
        elif name.endswith("sh") and len(words) > 1 and re.fullmatch("-[a-z]*c", words[0]):
            words[1] = self.of_shell(words[1])
        else:
            words = [self._word(word, bool(_WRITERS.fullmatch(name))) for word in words]
        if name == "find" and not re.search(_ACTS, " ".join(words)):
            words.insert(0, "-L")
        return [self._word(program, False) if "/" in program else program, *words]

    def of_shell(self, line: str) -> str:
        def replaced(found: re.Match[str]) -> str:
            if line[: found.start()].endswith((")", "`", '"', "'")):  # the rest of a word, as in $(pwd)/tmp
                return found[0]
            quote = found[1] or ""
            return quote + self._word(found[3] or found[2], True) + quote

        line = line if re.search(_ACTS, line) else re.sub(_FIND, r"\g<0>-L ", line)
        return re.sub(_WORD, replaced, line)

    def _word(self, word: str, may_write: bool) -> str:
        mirror, path, is_absolute = self._mirror, os.path.join(self._folder, word), word.startswith("/")
        try:
            if word in ("", "/") or (is_absolute and not access("/" + word.split("/")[1], os.F_OK)):
                return word  # such as a pattern
            place = mirror.locate(path)
            if not access(place, os.F_OK):
                need = NAME
            elif not may_write or (S_ISREG(stat(place).st_mode) and access(place, os.X_OK)):
                need = READ
            else:
                need = CONTENT if stat(place).st_size <= _MOST_COPIED else NAME
            return mirror.guess(word) if mirror.holds(mirror.locate(path, need)) else word
        except (OSError, ValueError):
            return word
