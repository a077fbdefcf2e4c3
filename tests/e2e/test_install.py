"""Other people's C and C++ projects, built against an installed stepwell or its source."""

import re
import shlex
import shutil
import subprocess

import pytest
from support.program import BUILD, ROOT, mpirun
from support.python import SCRIPTS

CACHE = (BUILD / "CMakeCache.txt").read_text().splitlines()
EXAMPLES = {"C": ("linear.c", "linear_c_example"), "CXX": ("linear.cpp", "linear_example")}
STRICT = "-Wall -Wextra -Wno-missing-field-initializers -Wpedantic -Werror"

pytestmark = pytest.mark.skipif(
    "STEPWELL_SANITIZE:STRING=" not in CACHE, reason="a sanitized library needs sanitized programs"
)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved since."""
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", folder / "first"], check=True)
    return (folder / "first").rename(folder / "moved here")


def write_project(folder, language, get_stepwell):
    shutil.copy(ROOT / "examples" / EXAMPLES[language][0], folder)
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(mine {language})
        {get_stepwell}
        add_executable(mine {EXAMPLES[language][0]})
        target_compile_options(mine PRIVATE {STRICT})
        target_link_libraries(mine PRIVATE stepwell::stepwell)
    """)


def check_under_mpirun(processes, program, language, **options):
    expected = processes.run(BUILD / EXAMPLES[language][1], "expected").stdout
    assert expected.startswith("y = ")
    assert processes.run(*mpirun(2), program, "run", **options).stdout == expected


@pytest.mark.parametrize("language", EXAMPLES)
def test_find_package(processes, tmp_path, prefix, language):
    write_project(tmp_path, language, "find_package(stepwell 0.1 REQUIRED)")
    processes.run("cmake", "-S", ".", "-B", "out", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    processes.run("cmake", "--build", "out")
    check_under_mpirun(processes, tmp_path / "out/mine", language)


def test_pkg_config_and_plain_c99(processes, tmp_path, prefix):
    search = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = processes.run("pkg-config", "--cflags", "--libs", "stepwell", env=search).stdout
    source = ROOT / "examples/linear.c"
    processes.run("cc", "-std=c99", *STRICT.split(), source, *shlex.split(flags), "-o", "mine")
    libraries = {"LD_LIBRARY_PATH": str(prefix / "lib")}
    check_under_mpirun(processes, tmp_path / "mine", "C", env=libraries)


def test_c_ranks_made_from_a_broadcast_resume_from_a_bucket(processes, prefix, s3):
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lstepwell", "-pthread"]
    processes.run("cc", *STRICT.split(), SCRIPTS / "bucket_threads.c", *flags, "-o", "mine")
    job = processes.run("./mine", s3.location, env={"LD_LIBRARY_PATH": str(prefix / "lib")})
    assert job.stdout == "7 7\n" * 2


def test_the_installed_program_uses_the_installed_modules(processes, prefix, config, tmp_path):
    copy = shutil.copytree(prefix, tmp_path / "copy", symlinks=True)
    built = {path.name for path in BUILD.glob("libstepwell_*.so")}
    assert {path.name for path in (copy / "lib/stepwell").iterdir()} == built
    command = [*mpirun(2), copy / "bin/stepwell", "train", config]
    assert "in place of MPI" not in processes.run(*command).stderr
    (module := copy / "lib/stepwell/libstepwell_mpi.so").unlink()
    assert re.search(f"in place of MPI: .*{copy}/lib/stepwell", processes.run(*command).stderr)
    assert (
        f"built {module} for Open MPI" in processes.run(copy / "bin/stepwell", "build-mpi").stdout
    )
    assert "in place of MPI" not in processes.run(*command).stderr


def test_the_library_needs_no_mpi_or_cuda_and_exports_only_its_own_names(processes, prefix):
    library = prefix / "lib/libstepwell.so"
    needed = processes.run("ldd", library).stdout
    assert "libcurl" in needed
    assert not [name for name in ("libmpi", "libcuda", "libnccl", "libdnnl") if name in needed]
    names = processes.run("nm", "--dynamic", "--defined-only", "-j", library).stdout.split()
    assert "stepwell_run_start" in names
    assert not [name for name in names if "stepwell" not in name[:14]]


def test_add_subdirectory(processes, tmp_path):
    # To save many minutes, stepwell's own objects are copied from this build.
    launcher = tmp_path / "compile-or-copy"
    launcher.write_text(f"""#!/bin/sh
        for word; do [ "$last" = -o ] && object=$word; last=$word; done
        built={shlex.quote(str(BUILD))}/${{object#stepwell/}}
        if [ -f "$built" ]; then exec cp "$built" "$object"; else exec "$@"; fi
    """)
    launcher.chmod(0o755)
    write_project(tmp_path, "CXX", f'add_subdirectory("{ROOT}" stepwell EXCLUDE_FROM_ALL)')
    processes.run(
        "cmake", "-S", ".", "-B", "out", "-GNinja", f"-DCMAKE_CXX_COMPILER_LAUNCHER={launcher}"
    )
    assert "CMAKE_BUILD_TYPE:STRING=\n" in (tmp_path / "out/CMakeCache.txt").read_text()
    processes.run("cmake", "--build", "out")
    check_under_mpirun(processes, tmp_path / "out/mine", "CXX")
