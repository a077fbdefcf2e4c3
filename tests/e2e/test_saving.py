"""One writer, whole checkpoints, and saves that fail without harm."""

import json
import shutil
from pathlib import Path

import pytest
from support.job import FOREVER, require_mount_namespaces
from support.processes import wait_until
from support.program import PROGRAM, mpirun


def log_entries(location, kind):
    entries = (json.loads(file.read_text()) for file in sorted(Path(location).glob("log/*.json")))
    return [entry for entry in entries if entry["kind"] == kind]


def test_all_ranks_saving_one_step_repeatedly_make_one_checkpoint(job, stepwell, location):
    done = job.run(3, "steps=6", "every=1", "saves_a_step=4")
    listed = [(item["step"], item["writer"]) for item in stepwell.ls(location)]
    assert listed == [(step, step % 3) for step in range(7)]
    assert len(log_entries(location, "publish")) == len(list(Path(location).glob("steps/*"))) == 7
    assert "error" not in done.stderr and "warning: step" not in done.stderr


def test_with_one_shard_the_writer_writes_everything(job, stepwell, location):
    job.break_storage("fail 2 .safetensors")
    process = job.run(3, "steps=4", "every=1", "shards=1")
    assert "step 3 was not saved: rank 2" in process.stderr
    listing = stepwell.ls(location)
    assert [(item["step"], item["writer"]) for item in listing] == [(1, 0), (2, 1), (4, 0)]
    assert all(len(list(Path(item["path"]).rglob("*.safetensors"))) == 1 for item in listing)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 4
    file.write_bytes(content)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-1])


@pytest.mark.parametrize(
    "damage, pattern",
    [
        (flip_a_bit, "model-*2.safetensors"),
        (flip_a_bit, "*.index.json"),
        (truncate, "state/*.safetensors"),
        (Path.unlink, "model-*2.safetensors"),
        (Path.unlink, "manifest.json"),
    ],
)
def test_damage_is_named_and_passed_over(stepwell, config, location, undisturbed, damage, pattern):
    stepwell.run("train", config, ranks=2)
    file = sorted(Path(stepwell.ls(location)[-1]["path"]).glob(pattern))[-1]
    damage(file)
    assert str(file) in stepwell.run("verify", location, expect=4).output

    resumed = stepwell.run("train", config, "train.steps=50", "keep.last=1", ranks=3).stderr
    assert "warning: step 40 is damaged" in resumed and str(file) in resumed
    assert "resumed from step 30" in resumed
    assert stepwell.weights_digest(location) == undisturbed("train.steps=50")
    assert [item["step"] for item in stepwell.ls(location, "--all")] == [40, 50]


def test_a_run_with_no_whole_checkpoint_is_left_as_it_is(stepwell, config, location):
    stepwell.run("train", config)
    for file in Path(location).glob("steps/*/model*.safetensors"):
        flip_a_bit(file)
    files = sorted(Path(location, "steps").rglob("*"))
    assert "no checkpoint" in stepwell.run("train", config, "keep.last=1", expect=4).stderr
    stepwell.run("gc", location, expect=None)
    assert sorted(Path(location, "steps").rglob("*")) == files


def test_drifted_replicas_are_refused(job, stepwell, location):
    error = job.run(3, "drift@1=7", expect=2).stderr
    assert "step 10 was not saved" in error
    assert "rank 1 (" in error and "ranks 0, 2 hold different values of 'back'" in error
    assert stepwell.steps(location) == [5]


def test_nan_is_not_published_over_good_checkpoints(job, stepwell, location):
    assert "'back' has turned NaN" in job.run(2, "nan=7", expect=1).stderr
    assert stepwell.steps(location) == [5]
    assert len(list(Path(location).glob("steps/*"))) == 1


def test_nan_is_named_when_storage_fails_in_the_same_save(job):
    job.break_storage("fail all .safetensors")
    # From 16 MiB on, a file is scanned while it is written.
    failed = job.run(1, "size=4400000", "lanes=1", "steps=1", "nan=0", expect=1)
    assert "'back' has turned NaN" in failed.stderr


def test_training_outlasts_failing_writes_and_tries_again(job, stepwell, location):
    job.run(2, "steps=5")
    job.break_storage("fail 1 .safetensors")
    arguments = (FOREVER, "lane_time=1ms", "max_failures=1000", "retry_after=20ms")
    process = job.start(2, *arguments, "every=50").wait_for("was not saved", count=3)
    assert "rank 1" in process.stderr and "Input/output error" in process.stderr
    wait_until(lambda: "Input/output error" in stepwell.status(location)["explanation"])
    assert stepwell.steps(location) == [5]
    watcher = stepwell.start("watch", location).wait_for("Input/output error")
    assert "failing" in watcher.stderr

    job.mend_storage()
    process.wait_for("published")
    job.assert_undisturbed(job.stop(process))
    stepwell.run("verify", location)
    assert len(list(Path(location).glob("steps/*"))) == len(stepwell.steps(location))


def test_a_failed_save_is_retried_long_before_the_next_is_due(job, stepwell, location):
    job.break_storage("fail all __metadata__")
    # One save is asked for, and no other is ever due.
    process = job.run(
        2, FOREVER, "every=0", "save=3", "retry_after=1ms", "max_failures=9", expect=1
    )
    failures = log_entries(location, "abandon")
    assert len(failures) == 9 and "9 failed saves in a row" in process.stderr
    assert stepwell.status(location)["state"] == "failed"


def test_a_failed_last_save_fails_the_job(job, stepwell, location):
    job.run(2, "steps=5")
    # This also breaks the log entry that names the shard, which must not pass for a success.
    job.break_storage("fail all .safetensors")
    error = job.run(2, "steps=7", "retry_after=1ms", expect=1).stderr
    assert "could not log the failed save" in error and "published" not in error
    assert "the last save failed" in error and "Input/output error" in error
    assert stepwell.steps(location) == [5]


def test_a_save_names_the_rank_it_waits_for(job, stepwell, location):
    job.break_storage("stall 1 .safetensors")
    process = job.start(2, "timeouts.rank=3s").wait_for("step 10 waits for the save of step 5")
    wait_until(lambda: "waiting for rank 1" in stepwell.status(location)["explanation"])
    stepwell.start("watch", location).wait_for("waiting for rank 1")
    assert stepwell.steps(location) == []
    job.mend_storage()
    process.wait()
    assert stepwell.steps(location) == [5, 10, 15, 20]


def test_a_write_that_hangs_for_good_has_a_deadline(job):
    job.break_storage("stall 1 .safetensors")
    error = job.run(2, "timeouts.save=1s", "max_failures=2", expect=1).stderr
    assert "the shards of rank 1" in error and "still stuck" in error


@pytest.mark.parametrize("fault", ["stall", "fail"])
@pytest.mark.parametrize("file", ['"tensors"', '"publish"'], ids=["manifest", "log entry"])
def test_a_bad_writer_is_replaced(job, stepwell, location, fault, file):
    job.break_storage(f"{fault} 1 {file}")
    process = job.start(3, FOREVER, "lane_time=1ms", "timeouts.writer=3s")
    process.wait_for("replaces the writer of step 10").wait_for("published step 15")
    job.mend_storage()
    job.stop(process)
    assert [item["writer"] for item in stepwell.ls(location)][:2] == [0, 2]
    published = [entry["id"] for entry in log_entries(location, "publish")]
    assert len(published) == len(set(published)) and not log_entries(location, "abandon")
    stepwell.run("verify", location)


@pytest.fixture
def local_disk(location):
    """Words before a rank's command that give all ranks but 0 an empty disk of their own."""
    require_mount_namespaces()
    disk = Path(location).parent
    disk.mkdir()
    script = '[ "$OMPI_COMM_WORLD_RANK" = 0 ] || mount -t tmpfs tmpfs "$0" && exec "$@"'
    return ("unshare", "--mount", "sh", "-c", script, disk)


def test_large_shards_are_relayed_both_ways(job, stepwell, location, local_disk):
    large = ("size=5000000", "lanes=1")  # each shard takes two frames
    assert "shards go through rank 0" in job.run(2, *large, "steps=1", wrapper=local_disk).stderr
    resumed = job.run(3, *large, "steps=2", wrapper=local_disk)
    assert "resumed from step 1" in resumed.stderr
    job.assert_undisturbed(resumed, *large)
    stepwell.run("verify", location)


@pytest.mark.parametrize("fault", ["fail", "stall"])
def test_the_relay_outlasts_a_fault_of_rank_0s_disk(job, stepwell, location, local_disk, fault):
    job.break_storage(f"{fault} 0 model-00002")
    patient = ("timeouts.save=2s", "max_failures=1000", "retry_after=20ms")
    process = job.start(2, FOREVER, "lane_time=1ms", "every=50", *patient, wrapper=local_disk)
    process.wait_for("was not saved", count=2)
    assert stepwell.steps(location) == []
    job.mend_storage()
    process.wait_for("published", timeout=30)
    job.assert_undisturbed(job.stop(process))
    stepwell.run("verify", location)


@pytest.fixture
def small_disk(processes, tmp_path):
    """A 4 MiB disk in a mount namespace: the words to enter it, and its path from outside."""
    require_mount_namespaces()
    disk = tmp_path / "runs"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && echo mounted && exec sleep 1000'
    holder = processes.start("unshare", "--mount", "sh", "-c", script, disk).wait_for("mounted")
    return ["nsenter", "--mount", "-t", holder.pid], Path(f"/proc/{holder.pid}/root{disk}")


def test_a_full_disk_costs_nothing(processes, stepwell, small_disk, config, location, undisturbed):
    enter, disk = small_disk

    def inside(*arguments, **options):
        return processes.run(*enter, PROGRAM, *arguments, **options).stdout

    settings = ("keep.last=2", "checkpoint.every=200ms", "checkpoint.max_failures=1000")
    train = (PROGRAM, "train", config, "train.steps=100000000", *settings)
    process = processes.start(*enter, *mpirun(2), *train).wait_for("published", count=2)

    def fill():
        with (disk / "filler").open("ab", buffering=0) as filler, pytest.raises(OSError):
            while True:
                filler.write(bytes(4096))
        failing = process.stderr.count("was not saved") >= 3
        return failing and "No space left on device" in inside("status", location)

    wait_until(fill, "saves to fail, and status to say why")
    assert json.loads(inside("ls", location, "--json"))
    inside("verify", location)

    saves = process.stderr.count("published")
    (disk / "filler").unlink()
    process.wait_for("published", count=saves + 2).kill()
    inside("verify", location)
    steps = f"train.steps={json.loads(inside('ls', location, '--json'))[-1]['step'] + 1}"
    inside(*train[1:], steps)
    shutil.copytree(disk / "a", processes.folder / "copy")
    assert stepwell.weights_digest("copy") == undisturbed(steps)
