"""How pip builds stepwell: with this machine's compiler and libraries, or else conda-forge's."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def what_is_missing() -> str:
    """CMake's first complaint about this machine, if it has one."""
    if not shutil.which("cmake"):
        return "no cmake"
    options = ["-DSTEPWELL_PYTHON_PACKAGE=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    if shutil.which("ninja"):
        options.append("-GNinja")
    with tempfile.TemporaryDirectory() as folder:
        probe = subprocess.run(["cmake", "-B", folder, *options], capture_output=True, text=True)
    complaint = probe.stderr[max(probe.stderr.find("CMake Error"), 0) :]
    return " ".join(complaint.split())[:200] if probe.returncode != 0 else ""


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, list[str] | str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    # Whoever passes options means them for their own compiler and libraries.
    chosen = config_settings or {"CMAKE_ARGS", "SKBUILD_CMAKE_ARGS"} & os.environ.keys()
    if chosen or not (missing := what_is_missing()):
        try:
            return str(build.build_wheel(wheel_directory, config_settings, metadata_directory))
        except SystemExit:
            if chosen:
                print(
                    "Without CMAKE_ARGS and --config-settings, a compiler or library that this "
                    "machine lacks is taken from conda-forge.",
                    file=sys.stderr,
                )
            raise

    print(
        "This machine lacks something that the build needs, so conda-forge's tools are used.",
        file=sys.stderr,
    )
    threads = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    python = f"3.{sys.version_info.minor}{threads}"
    command = ["bash", "scripts/wheel", "--python", python, "--out", wheel_directory]
    made = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if made.returncode != 0:
        sys.exit(
            "To use this machine's own tools instead, install `build_packages` of "
            f"scripts/lib/packages.sh. The first that is missing: {missing}"
        )
    return Path(made.stdout.strip()).name
