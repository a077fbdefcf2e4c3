"""`doctor` on sound and unsound stores, alone and under mpirun."""

import os
import signal
import threading
from pathlib import Path

import pytest
from cloud import proxy as faults
from support.copies import contents
from support.doctor import Report
from support.processes import wait_until
from support.program import PROGRAM, mpirun

SMALL = ("--size", "1MiB")
BASICS = ("write", "read", "list", "delete", "create-if-absent", "read-after-write", "listing")


def doctor(stepwell, location, **options):
    return Report(stepwell.run("doctor", location, *SMALL, "--json", **options))


def is_listing(request):
    return request.method == "GET" and "prefix" in request.query and "uploads" not in request.query


def test_a_disk_is_safe_and_the_folders_made_for_it_go(stepwell, tmp_path):
    (tmp_path / "empty").mkdir()
    report = doctor(stepwell, "empty/new/run")
    assert {report.outcome[name] for name in (*BASICS, "latency", "throughput", "clean-up")} == {
        "ok"
    }
    space = os.statvfs(tmp_path)
    assert 0 < report.json["measured"]["free_bytes"] <= space.f_blocks * space.f_frsize
    assert report.json["measured"]["write_bytes_per_second"] > 0
    assert os.listdir(tmp_path / "empty") == []

    text = stepwell.run("doctor", "empty", "--size", "2.5 mb").stdout
    assert "2.4 MiB written at" in text
    assert f"{tmp_path}/empty is safe for a run" in text
    assert os.listdir(tmp_path / "empty") == []


def test_a_bucket_is_safe_and_keeps_what_it_held(stepwell, bucket):
    bucket.put("notes.txt", b"mine")
    report = doctor(stepwell, bucket.location)
    assert set(report.outcome.values()) == {"ok"}
    assert {*BASICS, "multipart", "throughput"} <= set(report.outcome)
    assert any({"uploadId", "upload_id"} & set(r.query) for r in bucket.proxy.requests)
    assert (bucket.objects(), bucket.uploads()) == (["notes.txt"], [])


def test_a_live_run_is_not_disturbed(stepwell, config, location):
    job = stepwell.start("train", config, "train.steps=1000000000", "checkpoint.every=100 ms")
    stepwell.wait_for_step(location, 1)
    doctor(stepwell, location)
    job.send(signal.SIGTERM)
    job.wait(expect=75)
    assert sorted(os.listdir(location)) == ["curves", "jobs", "live", "log", "steps"]
    stepwell.run("verify", location)


@pytest.mark.parametrize("size", ["0", "-1", "big", "1 parsec", "nan", "2T", "1,5G", ""])
def test_a_bad_size_is_refused(stepwell, size):
    assert "--size" in stepwell.run("doctor", "x", "--size", size, expect=2).stderr


def test_it_does_not_fill_a_disk(stepwell, location, tmp_path):
    space = os.statvfs(tmp_path)
    size = int(space.f_bavail * space.f_frsize * 0.9)
    if size > 2**40:
        pytest.skip("the disk has more room than the largest --size")
    # Should the guard ever fail, the limit keeps this test from filling the disk itself.
    limited = ("prlimit", "--fsize=10000000", PROGRAM, "doctor", location, "--size", size, "--json")
    assert Report(stepwell.processes.run(*limited)).outcome["throughput"] == "skipped"


def test_a_server_that_ignores_preconditions_is_unsafe(stepwell, bucket):
    bucket.proxy.inject(faults.ignore_preconditions, times=None)
    report = doctor(stepwell, bucket.location, expect=2)
    assert report.failed == ["create-if-absent"]
    assert "precondition" in report.detail["create-if-absent"]
    assert bucket.objects() == []


@pytest.mark.parametrize(
    ("racers", "check"), [("threads", "create-if-absent"), ("ranks", "racing ranks")]
)
def test_a_server_that_fails_only_in_races_is_unsafe(stepwell, gcs, racers, check):
    together = threading.Barrier(2, timeout=60)

    def check_then_write(proxy, request):
        together.wait()
        return faults.ignore_preconditions(proxy, request)

    gcs.proxy.inject(check_then_write, lambda r: r.query.get("name", "").endswith(f"{racers}-0"), 2)
    report = doctor(stepwell, gcs.location, expect=2, ranks=2 if racers == "ranks" else None)
    assert report.failed == [check]
    assert gcs.objects() == []


@pytest.mark.parametrize(
    ("check", "is_cached"),
    [
        ("listing", lambda r: is_listing(r) and r.query["prefix"].endswith("/list/")),
        ("read-after-write", lambda r: r.method == "GET" and r.path.endswith("/fresh")),
    ],
)
def test_a_cache_in_front_of_the_server_is_unsafe(stepwell, s3, check, is_cached):
    cache = {}
    s3.proxy.inject(lambda proxy, r: cache.setdefault(r.target, proxy.forward(r)), is_cached, None)
    assert doctor(stepwell, s3.location, expect=2).failed == [check]
    assert s3.objects() == []


def test_altered_bytes_are_unsafe(stepwell, s3):
    def alter_reply(proxy, request):
        response = proxy.forward(request)
        response.body = response.body[::-1]
        return response

    s3.proxy.inject(alter_reply, lambda r: r.method == "GET" and r.path.endswith("/large"), None)
    assert doctor(stepwell, s3.location, expect=2).failed == ["throughput"]


@pytest.mark.parametrize(
    ("lacking", "failed"),
    [
        (("PutObject", "DeleteObject"), ["write"]),
        (("GetObject",), ["read"]),
        (("ListBucket",), ["list"]),
        (("DeleteObject",), ["delete", "clean-up"]),
    ],
)
def test_each_missing_permission_is_named(stepwell, s3, minio, lacking, failed):
    from cloud.s3 import key_variables

    needed = ("PutObject", "GetObject", "ListBucket", "DeleteObject", "ListBucketMultipartUploads")
    key = s3.server.temporary_key([f"s3:{name}" for name in needed if name not in lacking])
    report = doctor(stepwell, s3.location, expect=1, env=key_variables(key))
    assert report.failed == failed
    assert f"s3:{lacking[0]}" in report.detail[failed[0]]
    left = {key.split("/")[0] for key in s3.objects()}
    assert len(left) == ("clean-up" in failed)
    assert all(f"{folder} may be left behind" in report.detail["clean-up"] for folder in left)


def test_forbidden_multipart_uploads_are_named(stepwell, s3):
    refusal = faults.answer(s3.server.error(403, "AccessDenied"))
    s3.proxy.inject(refusal, lambda r: r.method == "POST" and "uploads" in r.query, None)
    assert doctor(stepwell, s3.location, expect=1).failed == ["multipart"]
    assert s3.objects() == []


def test_a_missing_bucket_is_named(stepwell, bucket):
    report = doctor(stepwell, f"{bucket.server.scheme}://no-such-bucket/a", expect=2)
    assert report.failed == ["write"]
    assert "no-such-bucket" in report.detail["write"]


def test_ctrl_c_in_an_upload_leaves_nothing(stepwell, s3):
    rule = s3.proxy.inject(faults.never_answer, lambda r: "partNumber" in r.query, None)
    process = stepwell.start("doctor", s3.location)
    wait_until(lambda: rule.hits)
    process.send(signal.SIGINT)
    process.wait(expect=130)
    assert (s3.objects(), s3.uploads()) == ([], [])


def test_ctrl_c_on_a_disk_leaves_nothing(stepwell, location):
    process = stepwell.start("doctor", location, "--size", "1GiB").wait_for("writing and reading")
    process.send(signal.SIGINT)
    process.wait(expect=130)
    assert not Path(location).parent.exists()


def test_ranks_race_and_sum_and_only_one_prints(stepwell, location):
    report = doctor(stepwell, location, ranks=3)
    names = ("versions", "processors", "shared storage", "allreduce exact", "allreduce fast")
    assert {report.outcome[name] for name in names} == {"ok"}
    assert "between 3 ranks" in report.detail["racing ranks"]
    assert [rank["sees_storage"] for rank in report.json["ranks"]] == [True] * 3
    assert set(report.json["ranks"][2]["versions"]) >= {"stepwell", "MPI"}
    assert report.json["measured"]["allreduce_exact_bytes_per_second"] > 0
    assert not Path(location).parent.exists()


def test_a_rank_that_does_not_see_the_folder_is_named(processes, tmp_path):
    shared, apart = tmp_path / "shared", tmp_path / "apart"
    shared.mkdir()
    apart.mkdir()
    command = (PROGRAM, "doctor", "runs/a", *SMALL)
    text = processes.run(
        *mpirun(2), "--wdir", shared, *command, ":", "-n", "1", "--wdir", apart, *command
    ).stdout
    assert f"rank 2 ({os.uname().nodename}) cannot see it" in text
    assert "between 2 ranks" in text
    assert text.count("is safe for a run, with") == 1
    assert contents(shared) == contents(apart) == {}


def test_bad_usage_under_mpirun_is_said_once(stepwell):
    assert stepwell.run("doctor", "x", "--size=big", ranks=2, expect=2).stderr.count("'big'") == 1
    assert doctor(stepwell, "ftp://x/y", ranks=2, expect=2).failed == ["location"]
