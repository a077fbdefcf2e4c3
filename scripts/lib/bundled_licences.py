"""Collects the licences of what a wheel holds: whoever passes it on passes those libraries on."""

import importlib.metadata
import json
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

COMPILED_IN = {"cli11", "libboost-headers", "nlohmann_json", "rapidjson"}


def texts_of(package: dict[str, Any], environment: Path) -> Path:
    information = Path(package["extracted_package_dir"], "info")
    if not information.exists():
        sys.exit(f"conda's cache has lost {information}; remove {environment} and try again")
    return information / "licenses"


def write_nanobind(folder: Path) -> None:
    folder.mkdir()
    files = {file.name: file for file in importlib.metadata.files("nanobind") or []}
    (folder / "LICENSE").write_text(files["LICENSE"].read_text())
    (folder / "robin_map").write_text(files["robin_map.h"].read_text().partition("#ifndef")[0])


def write_licences(environment: Path, libraries: Iterable[Path], folder: Path) -> None:
    files = {str(path.relative_to(environment)) for path in libraries}
    records = (json.loads(path.read_text()) for path in environment.glob("conda-meta/*.json"))
    packages = {record["name"]: record for record in records}
    lines = ["This wheel holds these packages of conda-forge, which has their sources:"]
    for name, package in sorted(packages.items()):
        if name not in COMPILED_IN and files.isdisjoint(package["files"]):
            continue
        lines.append(f"{name} {package['version']} {package['build']}: {package['license']}")
        if "GCC-exception" in package["license"]:
            # GCC's packages hold only their exception to the GPL, whose text readline has.
            shutil.copytree(texts_of(packages["readline"], environment), folder / name)
            exception = environment / "share/licenses/gcc-libs/RUNTIME.LIBRARY.EXCEPTION"
            shutil.copy(exception, folder / name)
        else:
            shutil.copytree(texts_of(package, environment), folder / name)
    (folder / "README").write_text("\n".join(lines) + "\n")
    # Its package only names the licence, which ends its header.
    header = (environment / "include/pugixml.hpp").read_text()
    (folder / "pugixml/LICENSE").write_text(header[header.rindex("/**") :])
    write_nanobind(folder / "nanobind")
