"""Stored runs that are kept compressed."""

import tarfile

from support.program import ROOT


def unpack_stored_run(name, folder):
    with tarfile.open(ROOT / "tests/stored_runs" / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder / "run"
