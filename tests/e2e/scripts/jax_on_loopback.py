"""jax_on_loopback.py SCRIPT ARGUMENTS...: runs it with JAX's gloo kept off the network."""

import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.jax_ranks import keep_gloo_on_loopback  # noqa: E402

keep_gloo_on_loopback()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
