"""Checks includes against the table of folders in docs/architecture.md, and imports for circles.

Usage: check_layers.py PROJECT
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

OUTSIDE = ("tests/", "bench/", "examples/", "scripts/")


def check_includes(root: Path) -> Iterator[str]:
    table = (root / "docs/architecture.md").read_text().split("| Folder |")[1].split("\n\n")[0]
    row_of: dict[str, int] = {}
    only: dict[str, tuple[str, ...]] = {}
    for row, line in enumerate(table.splitlines()[2:]):
        places, _, uses = (re.findall("`(.+?)`", cell) for cell in line.split("|")[1:4])
        for name in places:
            place = name if name.endswith("/") else f"include/stepwell/{name}"
            row_of[place], only[place] = row, tuple(uses)

    def place_of(path: str) -> str:
        return max((place for place in row_of if path.startswith(place)), key=len, default="")

    for folder in root.iterdir():
        if not folder.is_dir() or folder.name.startswith((".", "build")):
            continue
        for file in folder.rglob("*"):
            path = file.relative_to(root).as_posix()
            if file.suffix not in (".h", ".c", ".cpp", ".cu") or path.startswith(OUTSIDE):
                continue
            if not (own := place_of(path)):
                yield f"{path} is in no folder of the table"
                continue
            for quoted, public in re.findall(
                r'#include (?:"(.+)"|<(stepwell/.+)>)', file.read_text()
            ):
                used = quoted or f"include/{public}"
                other = place_of(used)
                if other == own and ".." not in used:
                    continue
                below = row_of.get(other, -1) >= row_of[own] + (0 if public else 1)
                if not below or ".." in used or not used.startswith(only[own] or ""):
                    yield f"{path} may not include {used}"


def check_imports(package: Path) -> Iterator[str]:
    """Imports inside functions count too: they hide a circle, and do not break it."""

    def name_of(file: Path) -> str:
        parts = file.relative_to(package.parent).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    files = {name_of(file): file for file in package.rglob("*.py*") if file.suffix != ".pyc"}
    uses: dict[str, set[str]] = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                uses[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                above = name_of(file.parents[node.level - 1]) if node.level else ""
                source = ".".join(filter(None, [above, node.module]))
                names = (f"{source}.{alias.name}" for alias in node.names)
                uses[module] |= {name if name in files else source for name in names}
            elif isinstance(node, ast.Constant) and f"{package.name}{node.value!s}" in files:
                uses[module] |= {f"{package.name}{node.value!s}"} - {package.name}  # a table's row
        for name in sorted(uses[module]):
            if f"{name}/".replace(".", "/").startswith(OUTSIDE):
                yield f"{module} may not import {name}"
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield "these modules import each other in a circle: " + ", ".join(error.args[1][1:])


def main() -> None:
    root = Path(sys.argv[1]).resolve()
    faults = [*check_includes(root), *check_imports(root / "python/stepwell")]
    if faults:
        sys.exit("\n".join([*faults, "See the table of folders in docs/architecture.md."]))


if __name__ == "__main__":
    main()
