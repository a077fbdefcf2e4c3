"""`pip install` gives a package and a command that work away from the checkout.

STEPWELL_TEST_WHEELS names a folder of wheels to test in place of building them.
"""

import json
import os
import platform
import re
import shlex
import sys
import sysconfig
import zipfile

import pytest
from support.authorities import PLACES, ask_over_tls
from support.doctor import Report
from support.gpus import STAND_IN, gpu_variables, stand_in_only
from support.job import require_mount_namespaces
from support.processes import Processes
from support.program import BUILD, ROOT, mpirun
from support.python import ENVIRONMENT, SCRIPTS

pytestmark = pytest.mark.long

BUILD_TIME = 3600
ENVIRONMENTS = ROOT / "build-wheel"
TOOLS = ENVIRONMENTS / "tools"
MACHINE = platform.machine()
PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15", "3.13t", "3.14t"]
OWN_PYTHON = f"3.{sys.version_info.minor}"
TORCH_VARIABLES = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONPATH"}

SAVE = """
import numpy as np, stepwell, sys
assert stepwell.__file__.startswith(sys.prefix)
weight = np.zeros(2, np.float32)
with stepwell.Run(sys.argv[1], every=2) as run:
    run.track(weight=weight)
    for step in run.steps(int(sys.argv[2])):
        weight += 1
assert weight[0] == run.step
try:
    stepwell.open("nowhere://run")
except stepwell.InvalidError:
    print("an error crossed from C++")
"""
PRINT_MAPS = "print(open('/proc/self/maps').read())\n"


def build(processes, *command, expect=0, **variables):
    """With the user's environment, which says where the package indexes and ccache's files are."""
    # ccache tells locales apart.
    locale = [] if "LC_ALL" in os.environ else ["env", "-u", "LC_ALL"]
    variables = dict(os.environ) | variables
    return processes.run(*locale, *command, env=variables, expect=expect, timeout=BUILD_TIME)


def in_shell(processes, *command, **options):
    script = 'source "$0/scripts/lib/packages.sh" && "$@"'
    return build(processes, "bash", "-ec", script, ROOT, *command, **options)


def require_conda(processes):
    if in_shell(processes, "conda_client", expect=None).status != 0:
        pytest.skip("needs micromamba, mamba or conda")


def conda_python(processes, version):
    package = f"python={version}"
    if version.endswith("t"):
        package = f"{package[:-1]}=*_cp{version.replace('.', '')}"
    folder = ENVIRONMENTS / f"python{version}"
    in_shell(processes, "install_conda_packages", folder, package, CONDA_OVERRIDE_GLIBC="2.28")
    return folder / "bin/python"


def new_venv(processes, folder, python=sys.executable):
    processes.run(python, "-m", "venv", "--without-pip", folder)
    return folder


def pip(venv):
    """The newest at hand, since an old one does not run on the latest Pythons."""
    python = TOOLS / "bin/python" if TOOLS.exists() else sys.executable
    return [python, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile"]


def borrow_frameworks(venv):
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "frameworks.pth").write_text(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    if given := os.environ.get("STEPWELL_TEST_WHEELS"):
        return ROOT / given
    folder = tmp_path_factory.mktemp("wheels")
    with Processes(tmp_path_factory.mktemp("building"), {}) as processes:
        require_conda(processes)
        printed = build(processes, ROOT / "scripts/wheel", "--out", folder).stdout.splitlines()
    assert sorted(printed) == sorted(map(str, folder.iterdir()))
    return folder


@pytest.fixture(scope="module")
def installed(wheels, tmp_path_factory):
    """An environment with the wheel, and with the frameworks of the tests' own."""
    folder = tmp_path_factory.mktemp("installed")
    with Processes(folder, {}) as processes:
        venv = new_venv(processes, folder / "new venv", conda_python(processes, OWN_PYTHON))
        borrow_frameworks(venv)
        build(processes, *pip(venv), "--no-index", "--find-links", wheels, "stepwell")
    return venv


def check_the_command(processes, venv, config, location):
    command = venv / "bin/stepwell"
    processes.run(command, "train", config, "train.steps=10")
    under_mpi = processes.run(*mpirun(2), command, "train", config, "train.steps=20")
    assert "warning" not in under_mpi.stderr
    processes.run(command, "launch", "-n", "3", "--", command, "train", config)
    listed = json.loads(processes.run(command, "ls", location, "--json").stdout)
    assert [checkpoint["ranks"] for checkpoint in listed] == [1, 2, 3, 3]

    processes.run(command, "train", config, "run=undisturbed")
    weights = []
    for number, run in enumerate([location, "undisturbed"]):
        processes.run(command, "export", run, f"model-{number}")
        weights.append((processes.folder / f"model-{number}/model.safetensors").read_bytes())
    assert len({file[8 + int.from_bytes(file[:8], "little") :] for file in weights}) == 1

    script = SAVE + PRINT_MAPS + "assert run.ranks == 2"
    ranks = processes.run(*mpirun(2), venv / "bin/python", "-c", script, "own-run", 4)
    assert "libmpi.so" in ranks.stdout


def check_a_kill_and_a_resume(processes, venv, launch=None):
    launch = launch or [venv / "bin/stepwell", "launch"]
    command = [*launch, "-n", "2", "--", venv / "bin/python", SCRIPTS / "installed_job.py"]
    job = processes.run(*command, env=TORCH_VARIABLES)
    assert job.output.count("resumed from step 3 to the same weights") == 2


def program_in(venv):
    (program,) = venv.glob("lib/python*/site-packages/stepwell/stepwell")
    return program


@pytest.mark.parametrize("location", ["s3"], indirect=True)
def test_the_wheels_command_trains(processes, installed, config, location):
    check_the_command(processes, installed, config, location)


@stand_in_only
def test_the_wheel_needs_only_the_driver_and_finds_pytorchs_nccl(processes, installed, tmp_path):
    (packages,) = installed.glob("lib/python3.??/site-packages")
    driver, nccl = tmp_path / "driver/libcuda.so.1", packages / "nvidia/nccl/lib/libnccl.so.2"
    variables = gpu_variables(tmp_path) | {"LD_LIBRARY_PATH": str(driver.parent)}
    for link in (driver, nccl):
        link.parent.mkdir(parents=True)
        link.symlink_to(STAND_IN / "libcuda.so.1")
    doctor = (installed / "bin/stepwell", "doctor", "--size", "1MiB", "--json")
    report = Report(processes.run(*doctor, env=variables))
    assert {report.outcome[name] for name in ("GPU copy", "GPU kernels", "NCCL")} == {"ok"}


def test_a_job_from_the_wheel_is_killed_and_resumes(processes, installed):
    check_a_kill_and_a_resume(processes, installed)


def test_the_wheel_builds_a_module_for_the_sites_mpi(processes, wheels, tmp_path):
    venv = new_venv(processes, tmp_path / "venv")
    borrow_frameworks(venv)
    build(processes, *pip(venv), "--no-index", "--find-links", wheels, "stepwell")
    program_in(venv).with_name("libstepwell_mpi.so").unlink()
    job = [*mpirun(2), venv / "bin/python", "-c", SAVE + PRINT_MAPS]
    assert "libmpi.so" not in processes.run(*job, "run", 2).stdout
    processes.run(venv / "bin/stepwell", "build-mpi")
    assert "libmpi.so" in processes.run(*job, "run", 4).stdout


@pytest.mark.parametrize("abi", ["cp311-cp311", "cp312-abi3", "cp313-cp313t", "cp314-cp314t"])
def test_auditwheel_agrees_with_the_tag(processes, wheels, abi):
    tag = f"manylinux_2_28_{MACHINE}"
    (wheel,) = wheels.glob(f"stepwell-*-{abi}-{tag}.whl")
    # With its default paths, it would go on to judge this machine's MPI.
    show = TOOLS / "bin/python", "-m", "auditwheel", "show", "--json", "--ldpaths=", wheel
    report = json.loads(processes.run(*show, env={"PYTHONPATH": str(TOOLS / "pypi")}).stdout)
    assert int(re.fullmatch(r"manylinux_2_(\d+)_.*", report["sym_tag"])[1]) <= 28
    assert report["policy_upgrades"][tag] == {"libs_to_eliminate": ["libmpi.so.40"]}


def test_a_wheel_has_its_licences_and_no_path_of_this_machine(wheels):
    (wheel,) = wheels.glob("*-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert [name for name, content in files.items() if bytes(ROOT) + b"/" in content] == []
    licences = {
        name.partition("/licenses/")[2]: content for name, content in files.items() if content
    }
    packages = [line.split()[0] for line in licences["README"].decode().splitlines()[1:]]
    assert {"libcurl", "openssl", "onednn", "libstdcxx", "libboost-headers"} <= set(packages)
    assert {*packages, "nanobind"} <= {name.partition("/")[0] for name in licences}
    assert b"Version 3" in licences["libstdcxx/COPYING"]
    assert b"Permission is hereby granted" in licences["pugixml/LICENSE"]


@pytest.mark.parametrize("version", PYTHONS)
def test_each_python_saves_and_resumes(processes, wheels, tmp_path, version):
    venv = new_venv(processes, tmp_path / "venv", conda_python(processes, version))
    build(processes, *pip(venv), "--only-binary=:all:", "numpy")
    build(processes, *pip(venv), "--no-index", "--find-links", wheels, "stepwell")
    for steps in 2, 4:
        assert "crossed" in processes.run(venv / "bin/python", "-c", SAVE, "run", steps).stdout
    listed = json.loads(processes.run(venv / "bin/stepwell", "ls", "run", "--json").stdout)
    assert [checkpoint["step"] for checkpoint in listed] == [2, 4]
    if version.endswith("t"):
        forced = processes.run(venv / "bin/python", "-Xgil=0", "-c", "import stepwell")
        assert "PYTHON_GIL" in forced.stderr


@pytest.fixture
def rocky_8(processes, wheels):
    """The words before a command that give it that system's glibc, libstdc++ and libgcc alone."""
    require_mount_namespaces()
    old = ENVIRONMENTS / "gcc8"
    in_shell(processes, "install_conda_packages", old, "libstdcxx-ng=8", "libgcc-ng=8")
    glibc = TOOLS / f"{MACHINE}-conda-linux-gnu/sysroot/lib64"
    # Preloaded, or conda's Python would bring its own. The loader's cache names this system's.
    script = """
        mount --bind /dev/null /etc/ld.so.cache
        mount --bind "$1" /lib64
        export LD_PRELOAD="$2/libgcc_s.so.1 $2/libstdc++.so.6"
        shift 2 && exec "$@"
    """
    return ["unshare", "--mount", "sh", "-ec", script, "sh", glibc, old / "lib"]


@pytest.mark.parametrize("location", ["s3"], indirect=True)
def test_glibc_2_28_runs_the_package_and_the_program(
    processes, installed, rocky_8, config, location
):
    report = PRINT_MAPS + "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    ran = processes.run(*rocky_8, installed / "bin/python", "-c", SAVE + report, location + "b", 4)
    assert "glibc 2.28" in ran.stdout
    assert "libstdc++.so.6.0.25" in ran.stdout
    assert not re.search(r"/lib/\w+-linux-gnu/", ran.stdout)
    processes.run(*rocky_8, program_in(installed), "train", config)
    processes.run(*rocky_8, program_in(installed), "verify", location)


def test_glibc_2_28_runs_a_job_that_is_killed_and_resumes(processes, installed, rocky_8):
    launch = [*rocky_8, program_in(installed), "launch", "--launcher", "local"]
    check_a_kill_and_a_resume(processes, installed, launch)


NEIGHBOURS = """
import ctypes, importlib, sys
for name in sys.argv[2:]:
    ctypes.CDLL(name, ctypes.RTLD_GLOBAL) if ".so" in name else importlib.import_module(name)
import jax, pytest, ssl, stepwell, torch

torch.set_num_threads(2)
state = {"torch": torch.ones(256, 256), "jax": jax.numpy.ones((8, 8))}
with stepwell.Run(sys.argv[1], every=1) as run:
    run.track(state=state)
    for step in run.steps(2):
        state.update({name: value @ value for name, value in state.items()})
        # Each throws in C++.
        pytest.raises(RuntimeError, torch.mm, torch.ones(2, 3), torch.ones(2, 3))
        with pytest.raises(jax.errors.JaxRuntimeError):
            jax.numpy.ones(2**48).block_until_ready()
        pytest.raises(stepwell.InvalidError, stepwell.open, "nowhere://run")
assert (state["torch"][0, 0], state["jax"][0, 0], run.published_step) == (256**3, 8**3, 2)
ssl.create_default_context()
"""
# As an MPI brings them, for all to see.
SYSTEM_LIBRARIES = ["libstdc++.so.6", "libcrypto.so.3", "libcurl.so.4", "libgomp.so.1"]


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_the_wheel_lives_beside_the_frameworks(processes, installed, s3, serve, certificate, order):
    secure = serve(s3.server.forward, certificate)
    variables = {"AWS_ENDPOINT_URL_S3": secure.url, "AWS_CA_BUNDLE": str(certificate.file)}
    names = ["stepwell", "jax", "torch", *SYSTEM_LIBRARIES][::order]
    # conda's Python would find conda's libraries.
    (packages,) = installed.glob("lib/python*/site-packages")
    variables |= {"PYTHONPATH": str(packages), "JAX_PLATFORMS": "cpu"}
    processes.run(sys.executable, "-c", NEIGHBOURS, s3.location, *names, env=variables)
    assert secure.connections


@pytest.mark.parametrize("place", [*PLACES.values(), "/etc/elsewhere"], ids=[*PLACES, "none"])
def test_the_wheel_finds_the_systems_authorities(processes, installed, serve, certificate, place):
    reached, errors = ask_over_tls(processes, installed / "bin/stepwell", serve, certificate, place)
    assert reached == (place in PLACES.values()), errors


@pytest.fixture
def git_url(processes):
    commit = processes.run("git", "-C", ROOT, "rev-parse", "HEAD").stdout.strip()
    return f"git+{ROOT.as_uri()}@{commit}"


def without_headers():
    """The words before a command that hide every -dev package from it."""
    require_mount_namespaces()
    return ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none /usr/include; exec "$@"', "sh"]


def sharing_objects(folder):
    """Variables with which ccache gives pip's clone the objects of the tests' own build."""
    settings = dict(re.findall(r"^(\w+):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M))
    if not (cache := settings.get("CMAKE_CXX_COMPILER_LAUNCHER")):
        return {}
    # Makes the clone look like this checkout, to ccache and to __FILE__.
    launcher = folder / "cached"
    launcher.write_text(f"""#!/bin/sh
        export CCACHE_BASEDIR="${{PWD%/*}}" CCACHE_IGNOREOPTIONS='-fmacro-prefix-map=*'
        exec {cache} "$@" -fmacro-prefix-map="$CCACHE_BASEDIR"={shlex.quote(str(ROOT))}
    """)
    launcher.chmod(0o755)
    return {
        "CMAKE_CXX_COMPILER_LAUNCHER": str(launcher),
        "CXX": settings["CMAKE_CXX_COMPILER"],
        "CXXFLAGS": settings["CMAKE_CXX_FLAGS"],
        "SKBUILD_CMAKE_DEFINE": f"STEPWELL_WERROR={settings['STEPWELL_WERROR']}",
        "SKBUILD_BUILD_DIR": "build",
    }


def test_a_git_url_with_the_systems_libraries(processes, git_url, config, location, tmp_path):
    venv = new_venv(processes, tmp_path / "new venv")
    build(processes, *pip(venv), "--no-cache-dir", git_url, **sharing_objects(tmp_path))
    assert not list(venv.glob("lib/python*/site-packages/stepwell.libs"))
    check_the_command(processes, venv, config, location)
    borrow_frameworks(venv)
    check_a_kill_and_a_resume(processes, venv)


def test_a_git_url_without_them(processes, git_url, config, location, tmp_path):
    require_conda(processes)
    venv = new_venv(processes, tmp_path / "new venv")
    build(processes, *without_headers(), *pip(venv), "--no-cache-dir", git_url)
    assert list(venv.glob("lib/python*/site-packages/stepwell.libs"))
    check_the_command(processes, venv, config, location)
    borrow_frameworks(venv)
    check_a_kill_and_a_resume(processes, venv)


def test_a_git_url_without_conda_either_says_what_to_run(processes, git_url, tmp_path):
    variables = {"PATH": "/usr/bin:/bin", "MAMBA_EXE": "", "CONDA_EXE": ""}
    if in_shell(processes, "conda_client", expect=None, **variables).status == 0:
        pytest.skip("cannot hide this machine's conda client")
    command = [*without_headers(), *pip(new_venv(processes, tmp_path / "venv")), "--no-cache-dir"]
    errors = build(processes, *command, git_url, expect=1, **variables).stderr
    first_lines = errors.partition("lines of output]")[2].strip().splitlines()[:3]
    assert "micro.mamba.pm/install.sh" in first_lines[-1]
