"""Starting this Python again, to run a module."""

import sys

_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); del sys.argv[: sys.argv.index('-m') + 1]; "
    "import runpy; runpy.run_module(sys.argv[0], run_name='__main__', alter_sys=True)"
)

PYTHON = (sys.executable, "-u", "-c", _RUN_MODULE)
"""Followed by `-m MODULE`, it imports nothing from the working folder. That is `python -P`, which 3.10 lacks."""
