"""JAX, Flax and optax in one process with four devices. test_jax_processes.py has several."""

import dataclasses
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")

import flax  # noqa: E402
import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
import pytest  # noqa: E402
import stepwell as sw  # noqa: E402
from flax import linen as nn  # noqa: E402
from flax import nnx  # noqa: E402
from flax.training.train_state import TrainState  # noqa: E402
from jax.sharding import Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from safetensors.numpy import load_file  # noqa: E402
from stepwell._boxes import How  # noqa: E402
from stepwell._memory import Rows  # noqa: E402
from support.python import start_script  # noqa: E402
from support.runs import Holder, restore, save_one  # noqa: E402
from support.stored import unpack_stored_run  # noqa: E402

long = pytest.mark.long
LINE = Mesh(jax.devices(), "x")
SQUARE = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
ADAM = optax.adam(0.01)


def array(value, shape=(4,), dtype=np.float32):
    """Made with no compilation."""
    return jax.device_put((value * np.arange(1, 1 + np.prod(shape))).reshape(shape).astype(dtype))


def put(value, mesh, *spec, **options):
    return jax.device_put(value, NamedSharding(mesh, P(*spec), **options))


def bits(tree):
    def of(leaf):
        if not isinstance(leaf, jax.Array):
            return repr(leaf)
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        return str(leaf.dtype), leaf.shape, jax.typeof(leaf).weak_type, data.tobytes()

    return [(path, of(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]


def placement(tree):
    return [(leaf.sharding, leaf.committed) for leaf in jax.tree.leaves(tree)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    value: Any
    label: str = dataclasses.field(default="a", metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, *items):
        self.items = items

    def tree_flatten(self):
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(*items)


class Layer(NamedTuple):
    weight: Any
    activation: Any


def train_state(value, tx=ADAM):
    params = {"dense": {"kernel": array(value, (4, 4)), "bias": array(value)}}
    return TrainState.create(apply_fn=None, params=params, tx=tx)


@jax.jit
def train(state):
    def loss(params):
        return ((X @ params["dense"]["kernel"] + params["dense"]["bias"]) ** 2).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def train_to(location, total, tracked, step=train, name="model", **options):
    with sw.Run(location, **options) as run:
        run.track(**{name: tracked})
        for _ in run.steps(total):
            tracked["state"] = step(tracked["state"])
    return tracked


@pytest.mark.parametrize("name", ["model", "state"])
def test_any_pytree_comes_back_in_the_targets_structure(location, name):
    def make(n):
        params = {"a": array(n), "frozen": array(n, dtype=jnp.bfloat16)}
        masked = optax.masked(ADAM, {"a": True, "frozen": False}).init(params)
        return {
            "keys": [jax.random.key(n), jax.random.key(n, impl="rbg"), jax.random.PRNGKey(n)],
            "optimizer": (jax.tree.map(lambda one: one + n, masked), optax.EmptyState()),
            "frozen": flax.core.freeze({"params": params}),
            "nodes": Record(Pair(array(n, (), np.int8), None, {3: n, 4: n / 2}, ())),
            "layer": Layer(nn.Partitioned(array(n, dtype=bool), ("x",)), jax.nn.relu),
            "weak": [jnp.asarray(n / 2), jnp.full(3, n)],
            "others": (np.full(2, n), array(n, (0, 2)), "text" * n, {}),
        }

    saved, fresh = make(3), make(0)
    save_one(location, **{name: saved})
    restore(location, **{name: fresh})
    assert jax.tree.structure(fresh) == jax.tree.structure(saved)
    assert bits(fresh) == bits(saved)
    assert not fresh["weak"][1].committed
    read = sw.open(location).latest().read(name)
    assert read["optimizer"][0].inner_state[0].mu["a"].tolist() == [3] * 4
    assert type(read["layer"].weight) is np.ndarray


def test_a_train_state_resumes_to_the_same_bits_and_exports_its_weights(location, tmp_path, capfd):
    unbroken = train_to(tmp_path / "unbroken", 9, {"state": train_state(1)})
    for total in (1, 5, 9):
        resumed = train_to(location, total, {"state": train_state(1)})
    assert bits(resumed) == bits(unbroken)
    assert "warning" not in capfd.readouterr().err
    params = resumed["state"].params

    checkpoint = sw.open(location).latest()
    checkpoint.export(tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert set(exported) == {"state.params.dense.kernel", "state.params.dense.bias"}
    assert exported["state.params.dense.bias"].tolist() == params["dense"]["bias"].tolist()
    for wrap in (
        lambda state: {"state": state},
        lambda state: {"other": state},
        lambda state: {"state": {"params": state.params}},
        lambda state: {"params": state.params},
        lambda state: state.params,
    ):
        for tree in (wrap(train_state(0)), wrap(jax.eval_shape(lambda: train_state(0)))):
            checkpoint.load(model=tree)
            weights = [leaf for leaf in jax.tree.leaves(tree) if getattr(leaf, "ndim", 0)][:2]
            assert bits(weights) == bits(jax.tree.leaves(params))

    tuned = {"state": train_state(0)}
    assert restore(tmp_path / "tuned", {"start_from": location}, model=tuned) == 0
    assert bits(tuned) == bits({"state": train_state(0).replace(params=params)})


def test_arrays_are_restored_to_the_targets_sharding(location):
    def make(n, mesh, *spec):
        return {
            "matrix": put(array(n, (8, 4), jnp.bfloat16), mesh, *spec),
            "on_host": put(array(n, (8, 4)), mesh, *spec, memory_kind="pinned_host"),
            "keys": put(jax.random.split(jax.random.key(n), 4), mesh, *spec[:1]),
            "replicated": put(jnp.asarray(n), mesh),
            "third": jax.device_put(array(n), jax.devices()[2]),
            "free": array(n),
        }

    saved = make(3, SQUARE, "y", "x")
    save_one(location, model=saved)
    explicit, one = jax.make_mesh((4,), ("x",)), Mesh(jax.devices()[1:2], "x")
    for layout in [(LINE, "x"), (LINE, None, "x"), (SQUARE, "y"), (explicit, "x"), (one, "x")]:
        fresh = make(0, *layout)
        before = placement(fresh)
        with jax.set_mesh(layout[0]), jax.transfer_guard("disallow"):
            restore(location, model=fresh)
        assert (bits(fresh), placement(fresh)) == (bits(saved), before)


def test_a_restore_compiles_nothing_anew_and_its_arrays_can_be_donated(location):
    def make(n):
        same = put(array(n, (4, 1024)), SQUARE, "x")
        return {"a": same, "b": same, "key": put(jax.random.key(n), SQUARE), "weak": jnp.asarray(n)}

    def work(tree):
        return tree | {"a": tree["a"] + tree["weak"], "b": tree["b"] * 2}

    step = jax.jit(work, donate_argnums=0)
    saved = step(make(1) | {"b": make(2)["b"]})
    saved["weak"] = jnp.asarray(5)
    save_one(location, state=saved)
    restore(location, state=(fresh := make(0)))
    result = step(fresh)
    assert step._cache_size() == 1
    expected = step(saved)
    for name in "ab":
        for own, other in zip(
            *(t[name].addressable_shards for t in (result, expected)), strict=True
        ):
            np.testing.assert_array_equal(own.data, other.data)


def test_a_snapshot_and_a_restore_on_the_cpu_copy_nothing():
    def addresses(one):
        return {shard.data.unsafe_buffer_pointer() for shard in one.addressable_shards}

    sharded = put(array(1, (8, 256), jnp.bfloat16), LINE, "x")
    rows = Rows()
    rows.add({"w": sharded}, How())
    assert {row[1] for row in rows.rows} == addresses(sharded)
    rows = Rows()
    made = rows.fill({"w": sharded}, How())()["w"]
    assert {row[1] for row in rows.rows} == addresses(made) != addresses(sharded)


@pytest.mark.parametrize(("size", "compare"), [(4, "sample"), (2**20, "all")])
def test_replicas_that_differ_in_one_process_are_refused(location, size, compare):
    shards = [np.zeros(size, np.float32) for _ in range(4)]
    shards[3][-1] = 1
    parts = jax.device_put(shards, jax.devices())
    drifted = jax.make_array_from_single_device_arrays((size,), NamedSharding(LINE, P()), parts)
    with pytest.raises(sw.MismatchError, match="'w' is replicated, but differs"):
        save_one(location, options={"compare": compare}, model={"w": drifted})


@pytest.mark.parametrize("name", ["model", "state"])
def test_structures_that_differ_are_named(location, name, capfd):
    def params(n, **more):
        return {"same": array(n), "deep": {"shape": array(n)}} | more

    saved = {
        "params": params(1, extra={"w": array(1)}),
        "opt": ADAM.init(array(1)),
        "more": array(1),
    }
    save_one(location, **{name: saved})
    fresh = {
        "params": params(2, missing=array(2), deep={"shape": array(2, (2, 2))}),
        "opt": optax.adabelief(0.1).init(array(2)),
    }
    before = bits(fresh)
    with pytest.raises(sw.MismatchError) as caught:
        restore(location, **{name: fresh})
    assert bits(fresh) == before
    restore(location, {"allow_change": True}, **{name: fresh})
    for text in (str(caught.value), capfd.readouterr().err):
        assert "params.extra' is only in the checkpoint" in text
        assert "more' is only in the checkpoint" in text
        assert "params.missing' is not in the checkpoint" in text
        assert "params.deep.shape' is F32 [2, 2] here and F32 [4] in the checkpoint" in text
        assert re.search("opt.0' has the type ScaleByBeliefState here and .*ScaleByAdamState", text)
    changed = [
        path for (path, now), (_, was) in zip(bits(fresh), before, strict=True) if now != was
    ]
    assert list(map(jax.tree_util.keystr, changed)) == ["['params']['same']"]


@pytest.mark.parametrize(
    ("saved", "fresh", "said"),
    [
        ({"scale": 1.0}, {}, "scale' is only in"),
        ({}, {"scale": 1.0}, "scale' is not in"),
        ({"a": None}, {"a": optax.MaskedNode()}, "a' has the type MaskedNode here"),
        ({"a": Pair(1, 2)}, {"a": Pair(1)}, "a.1' is only in"),
        ({"a": np.ones(2)}, {"a": None}, "a' has the type NoneType here and an array"),
    ],
)
def test_structures_that_differ_in_no_jax_array_are_named(location, saved, fresh, said):
    save_one(location, state={"params": {"w": array(1), **saved}})
    with pytest.raises(sw.MismatchError, match=said):
        restore(location, state={"params": {"w": array(1), **fresh}})


def test_an_objects_arrays_that_do_not_fit_keep_their_values(location):
    save_one(location, model=Holder({"a": array(1), "b": array(2), "c": array(3)}))
    same = put(array(0), LINE, "x")
    fresh = Holder({"a": same, "b": same, "c": put(array(7, (8,)), LINE, "x")})
    restore(location, {"allow_change": True}, model=fresh)
    assert bits(fresh.state) == bits({"a": array(1), "b": array(2), "c": array(7, (8,))})
    assert fresh.state["b"].sharding == same.sharding


def test_entries_that_training_adds_resume(location):
    def make():
        return {"w": put(array(1), LINE, "x"), "best": None, "losses": [], "gone": array(1)}

    state = make()
    with sw.Run(location) as run:
        run.track(state=state)
        for _ in run.steps(1):
            state |= {"best": ADAM.init(state["w"]), "key": jax.random.key(1), "note": "a"}
            state["losses"] += [jnp.asarray(0.5), 0.25]
            del state["gone"]
    restore(location, state=(fresh := make()))
    assert bits(fresh) == bits(state)
    assert fresh["best"][0].mu.sharding == state["w"].sharding


def test_what_only_the_script_can_make_is_warned_of(location, capfd):
    state = {"record": Record(array(1)), "best": None}
    with sw.Run(location) as run:
        run.track(state=state)
        for _ in run.steps(1):
            state |= {"record": Record(array(2), "b"), "best": Record(array(3))}
    log = capfd.readouterr().err
    assert "static fields of 'state/record'" in log and "'state/best' is a Record that was" in log
    with pytest.raises(sw.MismatchError, match="'state/best' was saved as a Record"):
        restore(location, state={"record": Record(array(0)), "best": None})
    restore(location, state=(fresh := {"record": Record(array(0)), "best": Record(array(0))}))
    assert bits(fresh) == bits(state)


def test_a_restore_writes_to_no_dict_that_is_also_something_else(location):
    def job(total):
        params, reference = {"w": array(1)}, {"w": array(1)}
        tracked, other = {"params": params, "tuned": reference}, {"ema": params}
        with sw.Run(location) as run:
            run.track(model=tracked, other=other)
            del params
            for _ in run.steps(total):
                for holder, key, by in (
                    (tracked, "params", 1),
                    (tracked, "tuned", 2),
                    (other, "ema", 3),
                ):
                    holder[key] = {"w": holder[key]["w"] + by}
        trees = tracked["params"], tracked["tuned"], other["ema"], reference
        return [int(tree["w"][0]) for tree in trees]

    assert [job(total) for total in (1, 2, 3)] == [[2, 3, 4, 1], [3, 5, 7, 1], [4, 7, 10, 1]]


def test_a_dict_in_a_variable_is_restored_in_place(location):
    for total in (2, 4):
        params = {"w": array(1)}
        with sw.Run(location) as run:
            run.track(state=(tracked := {"params": params}))
            for _ in run.steps(total):
                tracked["params"] = params = {"w": params["w"] + 1}
    assert params["w"][0] == 5


def test_a_loop_that_puts_nothing_back_is_told(location, tmp_path, capfd):
    def loop(location, step):
        state = train_state(1)
        with sw.Run(location) as run:
            run.track(model={"state": state})
            for _ in run.steps(4):
                state = step(state)

    loop(location, train)
    log = capfd.readouterr().err
    assert log.count("warning") == 1 and "the weights in 'model'" in log
    with pytest.raises(sw.InvalidError, match="has been donated"):
        loop(tmp_path / "donated", jax.jit(train, donate_argnums=0))
    with pytest.raises(sw.InvalidError, match="is a TrainState.*track a dict that holds it"):
        save_one(tmp_path / "bare", model=train_state(1))


def test_an_optimizers_state_that_is_not_put_back_is_warned_of(location, capfd):
    state = train_state(1)
    tracked = {"params": state.params, "opt": state.opt_state, "key": jax.random.key(0)}
    with sw.Run(location) as run:
        run.track(state=tracked)
        for _ in run.steps(4):
            state = train(state)
            tracked["params"] = state.params
    assert "no array of the optimizer's state in 'state/opt' has" in capfd.readouterr().err


def test_a_loop_that_ignores_the_restore_is_refused_before_it_saves(location):
    def loop(total):
        state = train_state(1)
        with sw.Run(location, every=1) as run:
            run.track(model=(tracked := {"state": state}))
            for _ in run.steps(total):
                tracked["state"] = state = train(state)

    loop(5)
    with pytest.raises(sw.InvalidError, match="train a variable from before the restore"):
        loop(10)
    assert sw.open(location).latest().step == 5


def test_a_step_that_changes_a_sharding_is_warned_of(location, capfd):
    train_to(location, 1, {"state": array(1)}, lambda one: put(one, LINE, "x"))
    assert "changed the sharding of 'state'" in capfd.readouterr().err


def test_shapes_alone_will_do_until_the_restore(location):
    def job(total, initializes=True):
        tracked = {}
        with sw.Run(location) as run:
            run.track(model=tracked)
            tracked["state"] = jax.eval_shape(lambda: train_state(1))
            if run.restore() == 0 and initializes:
                tracked["state"] = train_state(1)
            for _ in run.steps(total):
                tracked["state"] = train(tracked["state"]) if initializes else tracked["state"]
        return tracked["state"]

    with pytest.raises(sw.InvalidError, match="is only a shape and a type"):
        job(1, initializes=False)
    job(1)
    assert bits(job(2)) == bits(train(train(train_state(1))))


def test_what_cannot_be_saved_is_refused_before_the_first_step(location):
    with pytest.raises(sw.InvalidError, match="'w' is an array of int4"):
        restore(location, model={"w": array(1, dtype=jnp.int4)})
    module = nnx.Module()
    module.pair = nnx.data((array(1), array(2)))
    with pytest.raises(sw.InvalidError, match="Wrap its arrays in nnx.Variable"):
        restore(location, model=module)


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])
        self.layers[1].kernel = self.layers[0].kernel
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(self.norm(self.layers[0](x))))


@nnx.jit
def train_nnx(model, optimizer, rngs):
    x = X + rngs.normal(X.shape)
    optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))


NNX_WAYS = {
    "objects": lambda m, o, r: {"model": m, "optimizer": o, "rngs": r},
    "dict": lambda m, o, r: {"model": {"net": m, "rest": (o, r)}},
    "states": lambda m, o, r: {"model": nnx.state(m), "rest": {"state": nnx.state((o, r))}},
}


@pytest.mark.parametrize(
    "way", ["objects", pytest.param("dict", marks=long), pytest.param("states", marks=long)]
)
def test_nnx_resumes_to_the_same_bits(location, tmp_path, way, capfd):
    tx = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1), ADAM), 2)

    def job(location, total, seed):
        model = Net(seed)
        objects = model, nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.Rngs(seed)
        with sw.Run(location) as run:
            run.track(**NNX_WAYS[way](*objects))
            for _ in run.steps(total):
                train_nnx(*objects)
        assert model.layers[1].kernel is model.layers[0].kernel
        return bits(nnx.state(objects))

    job(location, 3, 0)
    assert job(location, 8, 1) == job(tmp_path / "unbroken", 8, 0)
    assert "warning" not in capfd.readouterr().err
    sw.open(location).export(tmp_path / "out")
    names = {name.removeprefix("net.") for name in load_file(tmp_path / "out/model.safetensors")}
    norm = {f"norm.{name}" for name in ("scale", "bias", "mean", "var")}
    assert names == {"layers.0.kernel", "layers.0.bias", "layers.1.bias", *norm}


@long
def test_nnx_loads_into_an_abstract_module_and_into_refs(location):
    saved = Net(1)
    saved.seen = nnx.Intermediate(array(1))
    save_one(location, model=saved)
    with nnx.var_defaults(ref=True):
        with_refs = Net(0)
    for model in (nnx.eval_shape(lambda: Net(0)), with_refs):
        sw.open(location).latest().load(model=model)
        assert bits(model.layers[0].kernel[...]) == bits(saved.layers[0].kernel[...])
        assert bits(model.dropout.rngs.key[...]) == bits(saved.dropout.rngs.key[...])


@long
def test_a_module_that_began_as_another_is_restored_apart_from_it(location):
    def job(total):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        with sw.Run(location) as run:
            run.track(model=model, extra=(extra := {"ema": model}))
            for _ in run.steps(total):
                extra["ema"] = jax.tree.map(lambda one: one + 10, extra["ema"])
                model.bias[...] += 1
        return int(model.bias[0]), int(extra["ema"].bias[0])

    assert [job(total) for total in (1, 2, 3)] == [(1, 10), (2, 20), (3, 30)]


def test_a_run_that_the_first_release_stored_resumes(tmp_path):
    def make(n):
        params = flax.core.freeze({"dense": {"w": put(array(n, (4, 2)), LINE, "x")}})
        moments = jax.tree.map(lambda one: one + n, ADAM.init(params))
        return {"model": {"params": params}, "state": {"opt": moments, "step": n, "stats": {}}}

    fresh, saved = make(0), make(3)
    saved["state"]["stats"]["late"] = np.ones(2)
    before = placement(fresh["state"]["opt"])
    assert restore(unpack_stored_run("jax", tmp_path), **fresh) == 1
    assert jax.tree.structure(fresh) == jax.tree.structure(saved)
    assert (bits(fresh), placement(fresh["state"]["opt"])) == (bits(saved), before)


@long
def test_a_reader_needs_no_jax(location, processes, tmp_path):
    train_to(location, 1, {"state": train_state(1)})
    (script := tmp_path / "read.py").write_text(
        "import sys, stepwell\n"
        "state = stepwell.open(sys.argv[1]).latest().read()['state']\n"
        "print(state['opt_state'][0].count, state['params']['dense']['bias'].shape)\n"
        "assert 'jax' not in sys.modules\n"
    )
    assert start_script(processes, script, location).wait().stdout == "1 (4,)\n"


@long
def test_keras_on_this_back_end_resumes_to_the_same_bits(processes):
    words = Path(__file__).with_name("test_keras.py"), "-k", "called_again_after_an_exception"
    env = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    assert "1 passed" in processes.run(sys.executable, "-m", "pytest", *words, env=env).stdout
