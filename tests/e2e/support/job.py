"""Runs test_job, a training program that misbehaves on request (tests/worker/job.cpp)."""

import subprocess

import pytest

from support.processes import DEADLINE
from support.program import BUILD, mpirun

FOREVER = "steps=1000000000"


def require_mount_namespaces():
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0:
        pytest.skip("needs the right to make a mount namespace")


class Job:
    def __init__(self, processes, location):
        self.processes = processes
        self.location = location
        self._fault = processes.folder / "fault"
        self._until = processes.folder / "until"

    def start(self, ranks, *arguments, wrapper=(), **options):
        launcher = mpirun(ranks) if ranks > 1 else []
        return self.processes.start(
            *launcher,
            *wrapper,
            BUILD / "test_job",
            f"run={self.location}",
            f"until={self._until}",
            *arguments,
            env={"FAULT_FILE": str(self._fault)} | options.pop("env", {}),
            **options,
        )

    def run(self, ranks, *arguments, expect=0, timeout=DEADLINE, **options):
        return self.start(ranks, *arguments, **options).wait(expect, timeout)

    def stop(self, process):
        self._until.touch()
        process.wait(75)
        self._until.unlink()
        return process

    def break_storage(self, fault):
        """See tests/worker/storage_faults.cpp."""
        staged = self._fault.with_suffix(".new")
        staged.write_text(fault)
        staged.rename(self._fault)

    def mend_storage(self):
        self._fault.unlink()

    def assert_undisturbed(self, process, *arguments):
        """Checks the weights that `process` printed against one rank's, left alone."""
        step = process.stdout.split()[0]
        elsewhere = f"run={self.processes.folder}/undisturbed-{step}"
        alone = self.run(1, *arguments, elsewhere, f"steps={step}", "every=0")
        assert process.stdout == alone.stdout
