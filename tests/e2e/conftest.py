"""Fixtures for the tests that run real processes."""

import os
import sys

import pytest

pytest.register_assert_rewrite("support", "cloud")

from support.job import Job  # noqa: E402
from support.processes import Processes, clean_environment  # noqa: E402
from support.program import Stepwell  # noqa: E402
from support.python import PACKAGES  # noqa: E402
from support.workload import write_config, write_data  # noqa: E402

# Tests fork, and a child hangs in OpenMP once its parent has started threads there.
os.environ["OMP_NUM_THREADS"] = "1"

pytest_plugins = ["cloud.fixtures"]
sys.path.insert(0, str(PACKAGES))


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("every_store"):
        metafunc.parametrize("location", ["disk", "s3", "gcs"], indirect=True)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="runs only with --long"))


@pytest.fixture
def environment(tmp_path):
    """The variables that the test's processes get. Changes reach those started later."""
    return clean_environment(tmp_path)


@pytest.fixture
def processes(tmp_path, environment):
    with Processes(tmp_path, environment) as started:
        yield started


@pytest.fixture
def stepwell(processes):
    return Stepwell(processes)


@pytest.fixture
def location(request, tmp_path):
    """Where the test's run lives, as text. Nothing is there yet.

    A folder, or under the mark `every_store` also an S3 and a GCS bucket.
    """
    if (store := getattr(request, "param", "disk")) != "disk":
        return request.getfixturevalue(store).location
    return str(tmp_path / "runs" / "a")


@pytest.fixture
def job(processes, location):
    return Job(processes, location)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with a small data set, which tests must not change."""
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def config(tmp_path, data, location):
    """A config file that trains 40 steps into `location` and keeps every tenth."""
    return write_config(tmp_path / "config.yaml", data, location)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, data):
    """undisturbed("train.steps=500") is the digest of the weights that one rank ends with."""
    known = {}

    def digest(*overrides):
        if overrides not in known:
            folder = tmp_path_factory.mktemp("undisturbed")
            with Processes(folder, clean_environment(folder)) as started:
                program = Stepwell(started)
                file = write_config(folder / "config.yaml", data, folder / "run")
                program.run("train", file, "checkpoint.every=1000000", *overrides)
                known[overrides] = program.weights_digest(folder / "run")
        return known[overrides]

    return digest
