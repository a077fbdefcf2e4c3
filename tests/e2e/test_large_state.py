"""What saving and restoring large state costs in traffic to a bucket."""

import re

import pytest
from cloud import proxy as faults
from support.python import start_script

STATE = 40 * 2**20


@pytest.fixture
def train(processes, bucket):
    def run(*arguments, launcher="mpirun", ranks=2):
        bucket.proxy.requests.clear()
        script = ("backbone.py", bucket.location, *arguments)
        return start_script(processes, *script, launcher=launcher, ranks=ranks).wait()

    return run


def is_copy(request):
    return "x-amz-copy-source" in request.headers or "/rewriteTo/" in request.path


def uploaded(bucket):
    return sum(int(request.headers.get("content-length", 0)) for request in bucket.proxy.requests)


def downloaded(bucket):
    ranges = (re.findall(r"\d+", r.headers.get("range", "0-0")) for r in bucket.proxy.requests)
    return sum(int(last) - int(first) for first, last in ranges)


def test_a_frozen_backbone_is_uploaded_twice_and_downloaded_once(bucket, train, stepwell):
    train(4, "16 MiB")
    assert 2 * STATE < uploaded(bucket) < 2.1 * STATE
    stepwell.run("verify", bucket.location)
    for launcher in ["mpirun", "torchrun"] if bucket.server.scheme == "s3" else ["mpirun"]:
        assert "resumed from step 4" in train(4, launcher=launcher, ranks=3).stderr
        assert STATE < downloaded(bucket) < 1.2 * STATE


def test_a_refused_copy_becomes_an_upload(bucket, train, stepwell):
    bucket.proxy.inject(faults.answer(bucket.server.error(403, "AccessDenied")), is_copy, None)
    assert "the file is written in full" in train(3).stderr
    assert "3 checkpoints" in stepwell.run("verify", bucket.location).stdout


def test_every_rank_learns_of_damage_that_one_downloads(bucket, train):
    train(2)
    key = max(key for key in bucket.objects() if "-frozen-" in key)
    bucket.put(key, bucket.get(key)[:-1] + b"!")
    again = train(2, ranks=3).stderr
    assert "fail their hash" in again and "resumed from step 1" in again


@pytest.mark.parametrize(("kind", "most"), [("set_metadata", 5.4), ("set_side_file", 3)])
def test_large_extras_take_a_few_times_their_size(processes, location, kind, most):
    for _ in ("new", "resumed"):
        grown = start_script(processes, "large_extras.py", location, kind).wait().stdout
        assert 1 < float(grown) < most
