"""What cluster file systems and their users do to a run: purges, moves, rsync and kills."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support.copies import cp, ids, log_files
from support.job import FOREVER
from support.processes import wait_until
from support.python import start_script
from support.runs import save_one

DAY = 86400
BUSY = (FOREVER, "every=1", "lane_time=1ms")


def files_in(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def temporaries(folder):
    return list(Path(folder).rglob(".*.stepwell-tmp"))


def age(folder):
    for file in files_in(folder):
        os.utime(file, (time.time() - 40 * DAY,) * 2)


def purge(folder):
    """Deletes what is over 30 days old by either of the times that a test can set."""
    limit = time.time() - 30 * DAY
    old = [f for f in files_in(folder) if min(f.stat().st_mtime, f.stat().st_atime) < limit]
    for file in old:
        file.unlink()
    return old


def test_linked_files_are_as_young_as_their_checkpoint(processes, stepwell, location):
    start_script(processes, "backbone.py", location, 6).wait()
    first, *_, before_last, last = ids(stepwell, location)
    linked = [file for file in files_in(Path(location, "steps", last)) if file.stat().st_nlink > 1]
    assert [file.stat().st_nlink for file in linked] == [3] * len(linked) != []
    began = Path(location, "steps", before_last, "manifest.json").stat().st_mtime_ns
    assert Path(location, "steps", first, "manifest.json").stat().st_mtime_ns < began
    assert all(file.stat().st_mtime_ns >= began for file in linked)


def test_a_purge_by_age_spares_all_that_a_young_checkpoint_needs(
    stepwell, config, location, undisturbed
):
    train = ("train", config, "checkpoint.every=1", "keep.last=1")
    stepwell.run(*train)
    age(location)
    stepwell.run(*train, "train.steps=41")
    assert Path(location, "log/000000000001.json") in purge(location)

    assert "older entries" in stepwell.run("verify", location).stderr
    assert stepwell.status(location)["state"] == "completed"
    assert location in stepwell.run("ls", location + "x", expect=3).stderr
    assert "resumed from step 41" in stepwell.run(*train, "train.steps=60").stderr
    assert stepwell.weights_digest(location) == undisturbed("train.steps=60")
    stepwell.run(*train, "seed=2", expect=2)
    stepwell.run("report", location)
    stepwell.run("cp", location, location + "-copy")


def test_a_run_whose_oldest_entries_are_gone_resumes_in_place(
    stepwell, config, location, undisturbed
):
    stepwell.run("train", config)
    for file in log_files(location)[:3]:
        file.unlink()
    assert stepwell.steps(location) == [10, 20, 30, 40]
    assert "start its job again" in stepwell.status(location)["explanation"]

    resumed = stepwell.run("train", config, "train.steps=60", ranks=2).stderr
    assert "identity" in resumed and "resumed from step 40" in resumed
    assert stepwell.weights_digest(location) == undisturbed("train.steps=60")
    assert "6 checkpoints" in stepwell.run("verify", location).stdout


def test_a_live_job_warns_of_a_purge_and_goes_on(job, stepwell, location):
    process = job.start(2, *BUSY)
    stepwell.wait_for_step(location, 8)
    for file in log_files(location)[:5]:
        file.unlink()
    job.stop(process.wait_for("something deletes this run's old files"))
    stepwell.run("verify", location)
    step = stepwell.steps(location)[-1]
    job.assert_undisturbed(job.run(1, f"steps={step + 2}"))


@pytest.mark.parametrize("spared", [0, 2])
def test_a_frozen_job_stays_fenced_when_its_next_entry_is_purged(
    stepwell, config, location, spared
):
    train = ("train", config, "checkpoint.every=1", "keep.last=1")
    zombie = stepwell.start(*train, "train.steps=100000000")
    stepwell.wait_for_step(location, 2)
    zombie.send(signal.SIGSTOP)
    step = stepwell.steps(location)[-1] + 40
    entries = len(log_files(location))
    stepwell.run(*train, "--takeover", f"train.steps={step}")
    for file in log_files(location)[(entries if spared else 0) : entries + 10]:
        file.unlink()
    wanted = ids(stepwell, location)

    zombie.send(signal.SIGCONT)
    zombie.wait(5)
    assert ids(stepwell, location) == wanted
    stepwell.run("verify", location)


def test_a_moved_run_leaves_its_name_free(job, stepwell, location):
    process = job.start(2, *BUSY)
    stepwell.wait_for_step(location, 2)
    watcher = stepwell.start("watch", location, "--", "sh", "-c", "echo holding; sleep 1000")
    watcher.wait_for("holding")
    Path(location).rename(location + ".old")
    assert "moved" in process.wait(5).stderr
    watcher.wait_for("cannot renew a pin")
    assert not Path(location).exists()
    assert "starting from step 0" in job.run(1).stderr
    stepwell.run("verify", location + ".old")


@pytest.mark.parametrize("older", ["log", "steps"])
def test_salvage_finds_the_whole_checkpoint_of_a_torn_copy(
    stepwell, config, location, tmp_path, undisturbed, older
):
    train = ("train", config, "keep={last: 1, every: 30}")
    torn, saved = tmp_path / "torn", tmp_path / "saved"
    stepwell.run(*train)
    shutil.copytree(Path(location, older), torn / older)
    stepwell.run(*train, "train.steps=50")
    newer = {"log": "steps", "steps": "log"}[older]
    shutil.copytree(Path(location, newer), torn / newer)

    result = cp(stepwell, "--salvage", torn, saved, expect=4)
    assert len(result["copied"]) == 2
    assert stepwell.steps(saved) == [30, {"log": 50, "steps": 40}[older]]
    stepwell.run(*train, f"run={saved}", "train.steps=60")
    assert stepwell.weights_digest(saved) == undisturbed("train.steps=60")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_interrupted_export_leaves_nothing_to_upload(stepwell, location, tmp_path, number):
    save_one(location, model={"w": np.zeros(2**25, np.float32)})
    folder = tmp_path / "model"
    (folder / "empty").mkdir(parents=True)

    def caught_in_mid_write():
        process = stepwell.start("export", location, folder, "--overwrite")
        while process.status is None and not temporaries(folder):
            time.sleep(0.001)
        process.send(number)
        return process.wait(None).status

    status = wait_until(caught_in_mid_write, "an export that is cut short")
    if number == signal.SIGKILL:
        stepwell.run("export", location, folder, "--overwrite")
    else:
        assert status == 128 + number
    assert not temporaries(folder)
    assert (folder / "empty").is_dir()


def test_what_killed_writers_left_goes_with_the_next_job_gc_or_cp(stepwell, config, location):
    def litter(run, *folders):
        for folder in folders:
            Path(run, folder).mkdir(exist_ok=True)
            Path(run, folder, ".file.0123456789abcdef.stepwell-tmp").write_text("half")

    copy = location + "-copy"
    stepwell.run("train", config)
    stepwell.run("cp", location, copy)
    for command in (("gc", location), ("train", config, "train.steps=50")):
        litter(location, "log", "live", "jobs")
        stepwell.run(*command)
        assert not temporaries(location)
    litter(copy, "log", "live", "jobs", "curves/train", "steps/000000045-0badf00d-1")
    stepwell.run("cp", location, copy)
    assert not temporaries(copy)


def test_the_local_copy_of_a_killed_reader_goes_with_the_next(stepwell, config, s3, tmp_path):
    stepwell.run("train", config, f"run={s3.location}")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    watch = ("watch", s3.location, "--latest", "--", "sh", "-c")
    killed, alive = (
        stepwell.start(*watch, "echo holding; sleep 1000", env={"TMPDIR": str(scratch)})
        for _ in range(2)
    )
    killed.wait_for("holding")
    alive.wait_for("holding")
    killed.kill()
    assert len(list(scratch.iterdir())) == 2
    stepwell.run(*watch, "true", env={"TMPDIR": str(scratch)})
    (held,) = scratch.iterdir()
    assert (held / "manifest.json").exists()


def test_a_run_that_was_purged_whole_is_not_begun_again_in_silence(job, location):
    job.run(1, "steps=2")
    for file in files_in(location):
        file.unlink()
    assert "only its empty folders are left" in job.run(1, "steps=2", expect=4).stderr
