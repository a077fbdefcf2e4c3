"""Copies the libraries of a conda environment into wheels, and has auditwheel check and tag them.

Usage: bundle_libraries.py ENVIRONMENT OUT WHEEL...

auditwheel would leave libstdc++ to the host, where it is too old, and renames only files. Two
versions of libstdc++ or OpenSSL in one process then call into each other and crash, so the copies'
symbols are renamed as well.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from bundled_licences import write_licences

MACHINE = platform.machine()
# glibc, the unwinder that glibc loads by name, and the site's MPI.
LEFT_TO_THE_HOST = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|gcc_s|mpi))\.so")
LINKER_SYMBOLS = {"_init", "_fini", "_end", "_edata", "__bss_start"}
# auditwheel takes whatever needs one of these symbol versions to need it of the host.
VERSION_OF_A_COPY = re.compile(rb"\0(GLIBCXX|CXXABI|ZLIB)_[\w.]+(?=\0)")


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def binaries_in(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if path.read_bytes().startswith(b"\x7fELF")]


def needed_by(binary: Path) -> list[str]:
    names = run("patchelf", "--print-needed", binary).split()
    return [name for name in names if not LEFT_TO_THE_HOST.match(name)]


def private_name(library: str) -> str:
    return library.replace(".so", "-stepwell.so", 1)


class Bundle:
    """The libraries that `binaries` need, under names that nothing else in a process has."""

    def __init__(self, environment: Path, binaries: Iterable[Path], scratch: Path) -> None:
        self.environment = environment
        self.originals: dict[str, Path] = {}
        waiting = list(binaries)
        while waiting:
            for name in set(needed_by(waiting.pop())) - self.originals.keys():
                self.originals[name] = (environment / "lib" / name).resolve(strict=True)
                waiting.append(self.originals[name])

        # A stack shows a name with such a suffix as it would the plain one.
        self.renaming = scratch / "renaming"
        self.renaming.write_text("".join(f"{name} {name}.stepwell\n" for name in self._symbols()))

        self.folder = scratch / "stepwell.libs"
        self.folder.mkdir()
        for name, original in self.originals.items():
            copy = self.folder / private_name(name)
            run(f"{MACHINE}-conda-linux-gnu-strip", "-o", copy, original)
            run("patchelf", "--set-soname", copy.name, copy)
            self.link(copy, "$ORIGIN")

    def _symbols(self) -> list[str]:
        command = f"{MACHINE}-conda-linux-gnu-nm", "-DP", "--defined-only"
        names = set()
        for library in self.originals.values():
            for name, kind, *_ in map(str.split, run(*command, library).splitlines()):
                if kind != "A":  # the name of a version
                    names.add(name.partition("@")[0])
        return sorted(names - LINKER_SYMBOLS)

    def link(self, binary: Path, search_path: str) -> None:
        """Makes `binary` use the copies, and forget the environment."""
        # OpenSSL and Kerberos would take settings and plug-ins from whoever made that folder.
        folder = bytes(self.environment)
        nowhere = b"/nonexistent".ljust(len(folder), b"/")
        content = binary.read_bytes().replace(folder, nowhere)
        binary.write_bytes(VERSION_OF_A_COPY.sub(lambda name: name[0].lower(), content))
        run("patchelf", "--set-rpath", search_path, binary)
        for name in needed_by(binary):
            run("patchelf", "--replace-needed", name, private_name(name), binary)
        run("patchelf", "--rename-dynamic-symbols", self.renaming, binary)


def unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for entry in archive.infolist():
            Path(archive.extract(entry, folder)).chmod(entry.external_attr >> 16 & 0o777)


def finish(folder: Path, bundle: Bundle, out: Path) -> Path:
    """Makes a wheel in `out` of the one that was unpacked as `folder`."""
    for binary in binaries_in(folder):
        libraries = os.path.relpath(folder / bundle.folder.name, binary.parent)
        bundle.link(binary, f"$ORIGIN/{libraries}")
    shutil.copytree(bundle.folder, folder / bundle.folder.name)
    (information,) = folder.glob("*.dist-info")
    write_licences(bundle.environment, bundle.originals.values(), information / "licenses")

    plain = folder.with_name(folder.name + ".whl")
    with zipfile.ZipFile(plain, "w") as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_file():
                archive.write(path, path.relative_to(folder))
    tag = f"manylinux_2_28_{MACHINE}"
    repair = "repair", "--plat", tag, "--only-plat", "--exclude", "libmpi.*", "--wheel-dir", out
    run(sys.executable, "-m", "auditwheel", *repair, plain)
    return out / plain.name.replace(f"linux_{MACHINE}", tag)


def main(environment: Path, out: Path, *wheels: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for wheel in wheels:
            unpack(wheel, scratch / wheel.stem)
        bundle = Bundle(environment, binaries_in(scratch), scratch)
        for wheel in wheels:
            print(finish(scratch / wheel.stem, bundle, out.resolve()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
