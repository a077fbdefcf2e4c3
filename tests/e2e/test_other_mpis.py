"""MPICH and Open MPI 5 from conda-forge: their mpirun, and modules that are built for them."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.cluster import SUBNET, Cluster, Slurm
from support.elastic import launch, members, wait_for_ranks
from support.processes import environment_of
from support.program import BUILD, PROGRAM, ROOT
from support.python import ENVIRONMENT, SCRIPTS
from support.workload import ENDLESS

pytestmark = pytest.mark.long

PACKAGES = {"mpich": "mpich=4", "openmpi": "openmpi=5"}
NAMES = {"mpich": "MPICH 4", "openmpi": "Open MPI v5"}
# Their wrappers would call conda-forge's compiler.
COMPILER = {"MPICH_CC": "cc", "OMPI_CC": "cc"}
FOR_4 = "module for Open MPI 4"
LINKS = "stepwell's TCP links on eth0"


def install(name):
    def call(*words):
        script = 'source "$0/scripts/lib/packages.sh" && "$@"'
        return subprocess.run(["bash", "-ec", script, ROOT, *words], timeout=1800).returncode

    if call("conda_client") != 0:
        pytest.skip("needs micromamba, mamba or conda")
    folder = (ROOT / ".tools").resolve() / name
    assert call("install_conda_packages", folder, PACKAGES[name]) == 0
    return folder / "bin"


class Site:
    """Three hosts with one MPI, which reaches no network but theirs."""

    def __init__(self, name, processes):
        self.name, self.processes, self.programs = name, processes, install(name)
        self.cluster = Cluster(processes)
        ssh = processes.folder / "ssh"
        ssh.write_text(f'#!/bin/sh\n[ "$1" != -x ] || shift\nexec {self.cluster.agent} "$@"\n')
        ssh.chmod(0o755)
        processes.environment.update(
            PATH=f"{self.programs}:{processes.environment['PATH']}",
            HYDRA_LAUNCHER_EXEC=str(ssh),
            PRTE_MCA_plm_ssh_agent=str(self.cluster.agent),
            PRTE_MCA_prte_if_include=f"{SUBNET}.0/24",
            UCX_TLS="self,tcp",
            FI_PROVIDER="tcp",
        )

    def build_module(self):
        module = self.processes.folder / f"{self.name}.so"
        built = self.cluster.run(PROGRAM, "build-mpi", "--output", module, env=COMPILER)
        assert f"built {module} for {NAMES[self.name]}" in built.stdout
        self.processes.environment["STEPWELL_MPI"] = str(module)

    def mpirun(self, *command, **options):
        return self.cluster.run("mpirun", "-n", 3, "-host", "n1,n2,n3", *command, **options)


@pytest.fixture(params=PACKAGES)
def site(request, processes):
    return Site(request.param, processes)


@pytest.fixture(params=["own module", FOR_4, "no module"])
def carrier(request, site):
    if request.param == "own module":
        site.build_module()
    elif request.param == "no module":
        site.processes.environment["STEPWELL_MPI"] = "off"
    # The mpirun of Open MPI 5 has the module for 4 load its own library, which has the same ABI.
    suits = request.param == "own module" or (request.param, site.name) == (FOR_4, "openmpi")
    return NAMES[site.name] if suits else LINKS


def kill_rank(job, rank):
    """The program, and not a shell around it."""

    def is_rank(pid):
        numbers = map(environment_of(pid).get, ("PMI_RANK", "PMIX_RANK"))
        return str(rank) in numbers and Path(f"/proc/{pid}/comm").read_text() == "stepwell\n"

    (pid,) = filter(is_rank, job.family())
    os.kill(pid, signal.SIGKILL)


def test_its_mpirun_trains_with_the_same_bits(
    site, carrier, stepwell, config, location, undisturbed
):
    job = site.mpirun(PROGRAM, "train", config)
    assert f"gradients are summed through {carrier}" in job.stderr
    assert job.stderr.count("own links in place of MPI") == (carrier == LINKS)
    assert stepwell.ls(location)[-1]["ranks"] == 3
    assert stepwell.weights_digest(location) == undisturbed()


def test_launch_restarts_stops_and_does_not_retry_a_bad_config(
    site, carrier, stepwell, config, location, undisturbed
):
    train = (PROGRAM, "launch", "--hosts", "n1,n2,n3", "-x", "A=b", "--", PROGRAM, "train", config)
    for fault in ("sede=1", "data.train.inputs=gone"):
        assert "restart 1" not in site.cluster.run(*train, fault, expect=2).stderr
    job = site.cluster.start(*train, *ENDLESS)
    stepwell.wait_for_step(location, 100)
    assert f"gradients are summed through {carrier}" in job.stderr
    kill_rank(job, 1)
    job.wait_for("resumed from step")
    assert "the job failed: rank 1 (n2)" in job.stderr
    site.cluster.send(job, signal.SIGTERM)
    job.wait(75)
    assert stepwell.weights_digest(location) == undisturbed(
        f"train.steps={stepwell.steps(location)[-1]}"
    )


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("exit 3", 3, "rank 1 (n2) exited with status 3"),
        ("kill -ILL $$", None, "rank 1 (n2) was killed"),
    ],
)
def test_launch_names_a_rank_that_ends_before_it_makes_a_run(site, fault, status, words):
    if site.name == "openmpi" and status is None:
        pytest.skip("this mpirun does not say which rank a signal has ended")
    script = f'[ "$(hostname)" != n2 ] || {fault}; exec sleep 1000'
    once = (PROGRAM, "launch", "--hosts", "n1,n2", "--max-restarts", 0, "--")
    job = site.cluster.run(*once, "sh", "-c", script, expect=status)
    assert words in job.stderr and job.status in (status, 1, 128 + signal.SIGILL)


def test_an_elastic_job_replaces_a_rank(site, stepwell, config, location):
    train = (PROGRAM, "train", config, *ENDLESS, "train.elastic=true")
    job = site.cluster.start(*launch(3, "--hosts", "n1,n2,n3"), *train)
    stepwell.wait_for_step(location, 100)
    os.kill(members(job)[1], signal.SIGKILL)
    wait_for_ranks(job, 2)
    wait_for_ranks(job, 3)
    site.cluster.send(job, signal.SIGTERM)
    assert "restart" not in job.wait(75).stderr


def test_a_job_restarts_from_memory(site, stepwell, config, location):
    train = (PROGRAM, "train", config, *ENDLESS, "checkpoint.in_memory=10")
    job = site.cluster.start(PROGRAM, "launch", "--hosts", "n1,n2", "--", *train)
    stepwell.wait_for_step(location, 200)
    kill_rank(job, 1)
    job.wait_for("resumed from")
    assert re.search("resumed from .*memory", job.stderr)


def test_the_transport_suite_passes(site):
    site.build_module()
    suite = site.mpirun(BUILD / "transport_suite", "--gtest_filter=On/*/AHostEach")
    assert suite.stdout.count("[  PASSED  ]") == 3


def test_its_module_under_srun_and_under_open_mpi_4(site, stepwell, config, environment):
    site.build_module()
    Slurm(site.cluster)
    plugin = {"mpich": "pmi2", "openmpi": "pmix"}[site.name]
    under_4 = {"mpich": LINKS, "openmpi": NAMES["openmpi"]}[site.name]
    environment["PATH"] = os.environ["PATH"]
    for name, launcher, carrier in [
        ("srun", ["srun", "-N3", f"--mpi={plugin}"], NAMES[site.name]),
        ("launch", ["salloc", "-N3", PROGRAM, "launch", "--"], NAMES[site.name]),
        ("mpirun", ["mpirun", "--bind-to", "none", "-H", "n1,n2,n3"], under_4),
    ]:
        job = site.cluster.run(*launcher, PROGRAM, "train", config, f"run={name}")
        assert f"gradients are summed through {carrier}" in job.stderr
        assert stepwell.ls(name)[-1]["ranks"] == 3


def test_build_mpi_gives_an_installed_package_its_module(site, tmp_path, location):
    package = shutil.copytree(BUILD / "python/stepwell", tmp_path / "site/stepwell")
    program = Path(shutil.copy(PROGRAM, package))
    assert f"built {package}/" in site.cluster.run(program, "build-mpi", env=COMPILER).stdout
    variables = ENVIRONMENT | {"PYTHONPATH": str(package.parent)}
    job = site.mpirun(sys.executable, SCRIPTS / "carried_job.py", location, env=variables)
    assert job.stdout == "3 ranks, with MPI\n"


def test_doctor_alone_names_an_mpirun_that_the_module_does_not_suit(processes):
    path = {"PATH": f"{install('mpich')}:{processes.environment['PATH']}"}
    said = processes.run(PROGRAM, "doctor", env=path).stdout
    assert re.search(r"warning +MPI .*does not work with .*mpich.*build-mpi", said), said
