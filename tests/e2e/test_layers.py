"""The lint's check of includes and imports, on small made-up projects."""

import subprocess
import sys

import pytest
from support.program import ROOT

TABLE = """\
| Folder | Holds | Uses only |
| --- | --- | --- |
| `cli/`, `python/`, `c_api/` | front ends | |
| `models/` | a model | `include/`, `base/` |
| `worker/`, `run.h` | `Run` | |
| `storage/run/`, `reader.h` | runs | |
| `storage/stores/` | bytes | |
| `base/`, `include/` | the rest | |
"""
CLEAN = {
    "docs/architecture.md": f"# Architecture\n\n{TABLE}\nMore text.\n",
    "cli/main.cpp": '#include "cli/words.h"\n#include "worker/saver.h"\n#include <vector>\n',
    "models/mlp.cpp": '#include <stepwell/run.h>\n#include "base/text.h"\n',
    "worker/run.cpp": '#include <stepwell/run.h>\n#include "storage/run/log.h"\n',
    "storage/run/log.cpp": '#include "storage/stores/store.h"\n',
    "include/stepwell/run.h": "#include <stepwell/reader.h>\n",
    "base/text.cpp": "#include <stepwell/error.h>\n",
    "tests/any_test.cpp": '#include "cli/words.h"\n',
    "python/stepwell/__init__.py": "from ._run import Run\n",
    "python/stepwell/_run.py": "import json\n\nfrom . import _arrays\n",
    "python/stepwell/_arrays.py": "def describe():\n    import numpy\n",
}


@pytest.fixture
def check(tmp_path):
    """check(files) runs the check on the clean project with these files added or replaced."""

    def run(files):
        for path, text in (CLEAN | files).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        command = [sys.executable, ROOT / "scripts/lib/check_layers.py", tmp_path]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return run


def only_fault(result):
    assert result.returncode == 1
    fault, advice = result.stderr.splitlines()
    assert "docs/architecture.md" in advice
    return fault


def test_a_clean_project_passes(check):
    result = check({})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("file", "include", "named"),
    [
        pytest.param("base/a.h", '"worker/saver.h"', "worker/saver.h", id="upward"),
        pytest.param("storage/stores/a.h", '"storage/run/log.h"', "storage/run/log.h", id="nested"),
        pytest.param("c_api/a.cpp", '"cli/words.h"', "cli/words.h", id="sideways"),
        pytest.param("storage/run/a.h", "<stepwell/run.h>", "include/stepwell/run.h", id="public"),
        pytest.param(
            "include/stepwell/reader.h", "<stepwell/run.h>", "include/stepwell/run.h", id="header"
        ),
        pytest.param("models/a.cpp", '"worker/saver.h"', "worker/saver.h", id="uses-only"),
        pytest.param("worker/a.cpp", '"base/../cli/a.h"', "base/../cli/a.h", id="dot-dot"),
        pytest.param("worker/a.cpp", '"worker/../cli/a.h"', "worker/../cli/a.h", id="own-dot-dot"),
        pytest.param("worker/a.cpp", '"tests/fake.h"', "tests/fake.h", id="from-tests"),
    ],
)
def test_an_include_against_the_table_fails(check, file, include, named):
    fault = only_fault(check({file: f"#include {include}\n"}))
    assert fault == f"{file} may not include {named}"


@pytest.mark.parametrize("file", ["extras/a.cpp", "storage/a.cpp"])
def test_a_source_in_an_unknown_folder_fails(check, file):
    assert only_fault(check({file: ""})) == f"{file} is in no folder of the table"


@pytest.mark.parametrize(
    "statement", ["from . import _run", "from ._run import Run", "import stepwell._run"]
)
def test_an_import_circle_hidden_in_a_function_fails(check, statement):
    fault = only_fault(check({"python/stepwell/_arrays.py": f"def describe():\n    {statement}\n"}))
    words, modules = fault.split(": ")
    assert "circle" in words
    assert set(modules.split(", ")) == {"stepwell._arrays", "stepwell._run"}
