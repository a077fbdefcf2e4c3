"""JAX in several processes. This one starts no back end, so that it can fork them."""

import hashlib
import os
import signal
import sys
import threading
from datetime import timedelta

import jax
import numpy as np
import optax
import pytest
import stepwell as sw
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file
from stepwell import _group, _jax_roll_call
from support.cluster import Cluster, Slurm
from support.forks import kill_this_process
from support.jax_ranks import on_processes, statuses_of
from support.processes import wait_until
from support.program import ROOT
from support.python import ENVIRONMENT, free_port, start_script
from support.runs import restore, save_one, steps_of

long = pytest.mark.long
EXAMPLE = ROOT / "examples/jax_train_state.py"
ADAM = optax.adam(0.01)
WEIGHTS = np.random.default_rng(0).normal(size=(12, 12)).astype(np.float32)


def put(value, mesh, *spec):
    value, sharding = np.asarray(value), NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__, value.dtype)


def job(location, total, during=lambda step: None, **options):
    """Leaves a digest of all its state beside the run."""
    # Each process has some of every row of the mesh, and they are not in order.
    mesh = Mesh(np.array(jax.devices()[::-1]).reshape(jax.process_count(), -1).T, ("x", "y"))
    params = {"cut": put(WEIGHTS, mesh, "x", "y"), "shared": put(WEIGHTS, mesh, "x")}
    zeros = {name: put(0 * WEIGHTS, mesh, *one.sharding.spec) for name, one in params.items()}
    moments = optax.ScaleByAdamState(put(np.int32(0), mesh), zeros, jax.tree.map(abs, zeros))
    key = jax.random.wrap_key_data(put(np.uint32([0, 1]), mesh))
    tracked = {"params": params, "opt": (moments, optax.EmptyState()), "key": key}
    shardings = jax.tree.map(lambda leaf: leaf.sharding, tracked)

    def work(state):
        key, used = jax.random.split(state["key"])
        x = jax.random.normal(used, (4, 12))
        grads = jax.grad(lambda p: ((x @ p["cut"] @ p["shared"]) ** 2).mean())(state["params"])
        updates, opt = ADAM.update(grads, state["opt"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt, "key": key}

    step = jax.jit(work, out_shardings=shardings, donate_argnums=0)
    with sw.Run(location, **{"every": 2, **options}) as run:
        assert run.ranks == jax.process_count()
        run.track(model=tracked)
        for number in run.steps(total):
            tracked.update(jax.block_until_ready(step(tracked)))
            run.wait()
            during(number)
    assert jax.tree.map(lambda leaf: leaf.sharding, tracked) == shardings
    whole = process_allgather(tracked | {"key": jax.random.key_data(tracked["key"])}, tiled=True)
    digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(whole)))
    with open(f"{location}.digests", "a") as file:
        print(digest.hexdigest(), file=file)


def digests(location):
    with open(f"{location}.digests") as file:
        return set(file.read().split())


def at(step, process, action):
    return lambda number: (number, jax.process_index()) == (step, process) and action()


def test_processes_started_by_hand_resume_to_the_same_bits(tmp_path, capfd):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    on_processes(2, 2, job, unbroken, 6)
    assert -signal.SIGKILL in statuses_of(2, 2, job, broken, 6, at(3, 1, kill_this_process))
    assert steps_of(broken) == [2]
    on_processes(2, 2, job, broken, 6)
    on_processes(1, 3, job, broken, 6)
    assert len(digests(broken) | digests(unbroken)) == 1
    assert sw.open(broken).latest().ranks == 2
    assert len(list(broken.glob("steps/000000006-*/model-*.safetensors"))) == 2
    assert "resumed from step 2" in capfd.readouterr().err


@long
def test_it_resumes_in_any_layout_after_one_kill_after_another(tmp_path):
    run = tmp_path / "run"
    for count, devices, step in (3, 1, 3), (2, 3, 5), (1, 4, 7):
        statuses_of(count, devices, job, run, 10, at(step, 0, kill_this_process))
        assert steps_of(run)[-1] == step - 1
    for count, devices in (2, 1), (4, 1), (3, 2), (1, 1):
        on_processes(count, devices, job, run, 10)
    assert len(digests(run)) == 1
    sw.open(run).export(tmp_path / "out")
    assert set(load_file(tmp_path / "out/model.safetensors")) == {"params.cut", "params.shared"}


@long
def test_a_signal_to_one_process_saves_and_stops_all(tmp_path):
    """JAX has a handler of its own for it."""

    def stopped(*arguments):
        with pytest.raises(sw.Stopped):
            job(*arguments, every=None)

    term = at(1, 1, lambda: os.kill(os.getpid(), signal.SIGTERM))
    on_processes(2, 1, stopped, tmp_path / "run", 10**6, term)
    [step] = steps_of(tmp_path / "run")
    for name in ("run", "unbroken"):
        on_processes(2, 1, job, tmp_path / name, step + 2)
    assert digests(tmp_path / "run") == digests(tmp_path / "unbroken")


@long
def test_arrays_that_only_some_processes_hold_and_each_ones_own(location):
    def make(n):
        first = Mesh(jax.devices()[:2], "x")
        here = Mesh(jax.local_devices(), "x")
        tree = {"cut": put(n * WEIGHTS, first, "x"), "scalar": put(np.float32(n), first)}
        tree |= {"local": put(n * WEIGHTS, here, "x"), "free": jax.device_put(n * WEIGHTS)}
        return tree, {"own": put(n * WEIGHTS + jax.process_index(), here, "x")}

    def shards(trees):
        leaves = jax.tree.leaves(trees)
        return [(one.sharding, [s.data.tolist() for s in one.addressable_shards]) for one in leaves]

    def work():
        saved, fresh = make(2), make(0)
        save_one(location, model=saved[0], own=sw.PerRank(saved[1]))
        restore(location, model=fresh[0], own=sw.PerRank(fresh[1]))
        assert shards(fresh) == shards(saved)
        everywhere = {"w": put(WEIGHTS, Mesh(jax.devices(), "x"), "x")}
        with pytest.raises(sw.Error, match="track it without PerRank"):
            restore(f"{location}2", own=sw.PerRank(everywhere))

    on_processes(2, 2, work)
    np.testing.assert_array_equal(sw.open(location).latest().read()["cut"], 2 * WEIGHTS)


@long
def test_replicas_that_differ_between_processes_are_refused(location):
    def work():
        drifted = put(WEIGHTS + jax.process_index(), Mesh(jax.devices(), "x"))
        with pytest.raises(sw.Error, match="'w'"):
            save_one(location, model={"w": drifted})

    on_processes(2, 1, work)
    assert steps_of(location) == []


@long
def test_no_process_writes_alone(location):
    runs = []

    def too_early():
        runs[0].track(model={"w": np.ones(2)})
        with pytest.raises(sw.InvalidError, match=r"initialize\(\) before making the stepwell.Run"):
            runs[0].restore()

    def only(processes):
        if jax.process_index() in processes:
            _group.START_TIMEOUT = timedelta(seconds=3)
            with pytest.raises(sw.RankFailedError, match="Every process must make"):
                sw.Run(location).restore()

    def two_of_three():
        if jax.process_index() == 2:
            assert sw.Run(f"{location}-own").ranks == 1
            return
        with pytest.raises(sw.InvalidError, match="process 2 makes another"):
            sw.Run(location).restore()

    on_processes(2, 1, too_early, before=lambda: runs.append(sw.Run(location)))
    on_processes(2, 1, only, [0], before=lambda: os.environ.update(SLURM_STEP_NUM_TASKS="2"))
    on_processes(3, 1, only, [0, 1])
    on_processes(3, 1, two_of_three)
    assert not os.path.exists(location)


def readable_whole(n):
    """By every process, though they lie on all."""
    mesh = Mesh(np.array(jax.devices()).reshape(jax.process_count(), -1), ("far", "near"))
    return {"copied": put(n * WEIGHTS, mesh), "cut": put(n * WEIGHTS, mesh, "near")}


@long
def test_the_first_process_may_make_the_run_alone(location, capfd):
    def first():
        tracked, batches = readable_whole(0), sw.Batches(8, 4)
        with sw.Run(location) as run:
            run.track(model=tracked, data=batches)
            for step in run.steps(5):
                assert len(next(batches)) == 4
                tracked.update(readable_whole(step + 1))
        fresh = readable_whole(0)
        restore(location, model=fresh, data=sw.Batches(8, 4))
        np.testing.assert_array_equal(fresh["copied"], 5 * WEIGHTS)
        everywhere = put(WEIGHTS, Mesh(jax.devices(), "x"), "x")
        shape = jax.ShapeDtypeStruct(WEIGHTS.shape, WEIGHTS.dtype, sharding=everywhere.sharding)
        for array in (everywhere, shape):
            with pytest.raises(sw.InvalidError, match="'w' lies partly on the devices of"):
                restore(f"{location}-sharded", model={"w": array})

    def work():
        _jax_roll_call.PATIENCE = timedelta(seconds=0.2)
        if jax.process_index() == 0:
            first()
            return
        assert len(next(sw.Batches(8, 4))) == 4
        jax.devices()  # which the first process waits for
        wait_until(lambda: os.path.exists(location))
        with pytest.raises(sw.InvalidError, match="too late .* process 0 has alone"):
            sw.Run(location).restore()

    on_processes(2, 2, work)
    np.testing.assert_array_equal(sw.open(location).latest().read()["cut"], 5 * WEIGHTS)
    assert "so process 0 has it alone" in capfd.readouterr().err


@long
@pytest.mark.parametrize("early", [False, True])
def test_each_process_may_have_a_location_of_its_own(tmp_path, early):
    runs = []

    def make():
        runs.append(sw.Run(tmp_path / f"run-{os.getpid()}"))

    def work():
        _jax_roll_call.PATIENCE = timedelta(days=1)
        early or make()
        with runs[0] as run:
            run.track(model=readable_whole(1 + jax.process_index()))
            run.save(1)
        try:
            sw.Run(tmp_path / "shared")
        except sw.InvalidError as error:
            (tmp_path / "refused").write_text(str(error))

    on_processes(2, 1, work, before=lambda: early and make())
    saved = [sw.open(run).latest().read()["cut"].tolist() for run in tmp_path.glob("run-*")]
    assert sorted(saved) == sorted([WEIGHTS.tolist(), (2 * WEIGHTS).tolist()])
    assert "has alone" in (tmp_path / "refused").read_text()


@long
def test_batches_are_shared_out_once_the_run_is_shared(location):
    def work():
        batches = sw.Batches(8, 4)
        assert len(next(batches)) == 4
        with sw.Run(location) as run:
            run.track(data=batches)
            run.restore()
            assert len(next(batches)) == 2

    on_processes(2, 1, work)


@long
def test_all_may_make_a_run_that_only_the_first_process_uses(location):
    def work():
        _jax_roll_call.PATIENCE = timedelta(seconds=0.2)
        with sw.Run(location) as run:
            tracked, batches = readable_whole(1), sw.Batches(8, 4)
            if jax.process_index() == 0:
                run.track(model=tracked, data=batches)
                run.save(run.restore() + 1)
            assert len(next(batches)) == 4

    for _ in range(2):
        on_processes(2, 1, work)
    assert steps_of(location) == [1, 2]


@long
@pytest.mark.parametrize("late", [0, 1])
def test_a_process_that_has_made_the_run_is_awaited_if_its_shards_are_needed(location, late):
    def work():
        _jax_roll_call.PATIENCE = timedelta(0)
        with sw.Run(location) as run:
            run.track(model={"w": put(WEIGHTS, Mesh(jax.devices(), "x"), "x")})
            process_allgather(np.zeros(1))
            store = jax._src.distributed.global_state.client
            if jax.process_index() == late:
                wait_until(lambda: store.key_value_dir_get("stepwell/verdicts"))
            run.save(run.restore() + 1)

    on_processes(2, 1, work)
    assert sw.open(location).latest().ranks == 2


@long
def test_torchruns_variables_do_not_call_for_pytorch(tmp_path):
    def before():
        os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        sys.modules["torch"] = None

    on_processes(2, 1, job, tmp_path / "run", 2, before=before)


@long
def test_a_hung_process_is_shown_and_ends_the_job(tmp_path, capfd):
    def hang_here():
        threading.Event().wait()

    def work():
        job(tmp_path / "run", 6, at(2, 1, hang_here), timeouts=sw.Timeouts(step=20))

    assert all(statuses_of(2, 1, work, patient=True))
    log = capfd.readouterr().err
    assert "past timeouts.step" in log and "hang_here" in log


def example(processes, *arguments, launcher="alone", ranks=1):
    address = f"127.0.0.1:{free_port()}"
    env = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    words = EXAMPLE, *arguments, *(["--distributed"] if ranks > 1 else [])
    return start_script(
        processes, "jax_on_loopback.py", *words, launcher=launcher, ranks=ranks, env=env
    )


@long
def test_the_example_under_launchers(processes, stepwell, tmp_path):
    started = example(processes, "run", "--steps", 10**6, "--every", 5, launcher="launch", ranks=2)
    started.wait_for("published")
    os.kill(started.rank_pid(1), signal.SIGKILL)
    started.wait_for("resumed from")
    started.send(signal.SIGTERM)
    started.wait(75)
    total = stepwell.steps("run")[-1] + 5
    for run in ("run", "unbroken"):
        log = example(processes, run, "--steps", total, launcher="mpirun", ranks=2).wait().stderr
        assert "warning: " not in log.replace("warning: ranks 0, 1", "")
    assert stepwell.weights_digest("run") == stepwell.weights_digest("unbroken")
    assert "resumed from" in example(processes, "run", "--steps", total + 5).wait().stderr
    stepwell.run("export", "run", "out")
    assert load_file(tmp_path / "out/model.safetensors")["state.params.layers_0.kernel"].shape == (
        16,
        64,
    )


@long
def test_the_example_under_srun_without_mpi(processes, stepwell, environment):
    environment.update(ENVIRONMENT, JAX_PLATFORMS="cpu")
    cluster = Slurm(Cluster(processes)).cluster
    words = sys.executable, EXAMPLE, "run", "--distributed", "--steps", 5
    cluster.start("srun", "--nodes=2", "--mpi=none", *words).wait(timeout=300)
    assert [(one["step"], one["ranks"]) for one in stepwell.ls("run")] == [(5, 2)]
