"""Python runs this first in each of a sheltered program's processes. It then runs the user's own, if any."""

import os
import sys
from importlib import import_module

_HERE = os.path.dirname(__file__)
_PACKAGE = "_truestep_shelter"  # the folder above, under a name by which none of truestep is imported


def _install() -> None:
    package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(_HERE)]
    if private := os.environ.get("TRUESTEP_MIRRORED"):
        mirror = import_module(f"{_PACKAGE}.mirror").Mirror(private)
        redirect, libraries = import_module(f"{_PACKAGE}.redirect"), import_module(f"{_PACKAGE}.libraries")
        redirect.Redirect(mirror).install()
        libraries.Libraries(mirror).install()
    else:
        replacing = import_module(f"{_PACKAGE}.replacing")
        replacing.replace({os.rename: replacing.rename, os.replace: replacing.rename})


def _chain() -> None:
    """Our folder stays on the path, from which some libraries make their workers' PYTHONPATH."""
    sys.path[:] = [each for each in sys.path if each != _HERE]
    del sys.modules[__name__]
    try:
        import_module(__name__)  # `site` passes over the error that says there is none
    finally:
        sys.path.insert(0, _HERE)


_install()
_chain()
