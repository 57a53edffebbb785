"""Runs Python code on the pretend device: python -m tests.pretend_cuda (SCRIPT | -m MODULE) [ARGUMENT ...]"""

import runpy
import sys

from tests import pretend_cuda

if len(sys.argv) < 2 or sys.argv[1:] == ["-m"]:
    sys.exit(__doc__)
pretend_cuda.install()
if sys.argv[1] == "-m":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
