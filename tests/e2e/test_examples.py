import re
import sys

import pytest
from support.program import BUILD, PROGRAM, ROOT, mpirun
from support.python import ENVIRONMENT, PACKAGES


@pytest.mark.parametrize("example", ["linear_example", "linear_c_example"])
def test_the_linear_example_finds_its_line_at_any_rank_count(processes, example):
    alone = processes.run(BUILD / example, "alone").stdout
    assert processes.run(*mpirun(3), BUILD / example, "three").stdout == alone
    _, _, slope, _, _, intercept = alone.split()
    assert (float(slope), float(intercept)) == pytest.approx((3, 2), abs=0.01)


@pytest.mark.skipif(not PACKAGES.exists(), reason="this build has no Python package")
def test_the_job_in_the_readme_trains(processes, stepwell):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    processes.run(PROGRAM, "launch", "-n", 2, "--", sys.executable, "-c", script, env=ENVIRONMENT)
    assert stepwell.steps("runs/a") == [1000]
    assert stepwell.status("runs/a")["metrics"]["loss"] < 3  # from 4.16
