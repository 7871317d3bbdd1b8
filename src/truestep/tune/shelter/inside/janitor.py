"""The process that removes the shelter's folder once nobody holds its input open, however they ended."""

import os
import signal
import sys
from contextlib import suppress

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def remove(folder: str) -> None:
    """Also where a program, or an overlay, has left folders that their owner may not read or change.

    It follows no link, and enters nothing that an unprotected program has mounted.
    """
    with suppress(OSError):
        if os.path.islink(folder) or os.path.ismount(folder):
            return
        os.chmod(folder, 0o700)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                remove(entry.path)
            else:
                with suppress(OSError):
                    os.unlink(entry.path)
        os.rmdir(folder)


def main() -> None:
    for each in ENDINGS:
        signal.signal(each, signal.SIG_IGN)
    sys.stdin.buffer.read()
    remove(sys.argv[1])
