"""For jobs that must do without stepwell."""

import sys


def uninstall_stepwell():
    """In a forked process. From here on, not even a pickle can import it."""
    for name in [name for name in sys.modules if name.startswith("stepwell.")]:
        del sys.modules[name]
    sys.modules["stepwell"] = None
