"""Lightning's Trainer with stepwell's CheckpointIO."""

import os
import re
import resource
import time
from pathlib import Path

import pytest
from support.forks import in_fork, kill_this_process
from support.processes import wait_until
from support.python import ENVIRONMENT
from support.runs import steps_of, stored_run
from support.workload import damage

os.environ.update(ENVIRONMENT, MASTER_ADDR="127.0.0.1")

import lightning  # noqa: E402
import stepwell as sw  # noqa: E402
import torch  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins.environments import LightningEnvironment  # noqa: E402
from lightning.pytorch.plugins.io import AsyncCheckpointIO  # noqa: E402
from lightning.pytorch.strategies import FSDPStrategy, SingleDeviceStrategy  # noqa: E402
from lightning.pytorch.tuner import Tuner  # noqa: E402
from stepwell.lightning import CheckpointIO  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
SCORES = [3.0, 1.0, 2.0, 4.0]  # by epoch


class Net(lightning.LightningModule):
    def __init__(self, seed=0, hooks=None):
        super().__init__()
        self.save_hyperparameters("seed")
        torch.manual_seed(seed)
        first, last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        last.weight = first.weight
        self.layers = torch.nn.Sequential(first, torch.nn.BatchNorm1d(4), last)
        self.hooks = hooks or {}

    def training_step(self, batch, _index):
        self.log("score", SCORES[self.current_epoch])
        return (self.layers(batch) - batch).square().mean()

    def on_train_epoch_start(self):
        self.hooks.get(self.current_epoch, lambda: None)()

    def test_step(self, _batch, _index):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


def new_trainer(io, epochs=4, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {"accelerator": "cpu", "enable_checkpointing": io is not None, **quiet, **options}
    return lightning.Trainer(plugins=io, max_epochs=epochs, **options)


def loader():
    return torch.utils.data.DataLoader(DATA, batch_size=4)


def fit(io, net, **options):
    new_trainer(io, **options).fit(net, loader(), ckpt_path=io and io.resume())
    return bits(net)


def bits(net):
    return {name: tensor.numpy().tobytes() for name, tensor in net.state_dict().items()}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_killed_and_resumed_it_ends_with_the_same_bits(location, stepwell):
    def die_once_saved():
        wait_until(lambda: 8 in steps_of(location))
        kill_this_process()

    assert in_fork(fit, CheckpointIO(location), Net(hooks={2: die_once_saved})) == -9
    assert fit(CheckpointIO(location), Net(1, {1: pytest.fail})) == fit(None, Net())
    assert steps_of(location) == [4, 8, 12, 16]
    assert stepwell.status(location)["state"] == "completed"
    assert not list(Path().rglob("*.ckpt"))

    net = Net(2)
    sw.open(location).latest().load(model=net)
    assert bits(net) == fit(None, Net())


def test_it_resumes_from_before_a_damaged_checkpoint(location):
    fit(CheckpointIO(location), Net(), epochs=2)
    damage(next(Path(sw.open(location).latest().path).glob("*.safetensors")))
    assert fit(CheckpointIO(location), Net(1, {0: pytest.fail})) == fit(None, Net())


def test_the_best_is_kept_and_loaded_under_lightnings_name_for_it(location):
    io = CheckpointIO(location, keep=sw.Keep(last=1, best="score", mode="min"))
    trainer = new_trainer(io, callbacks=[ModelCheckpoint(monitor="score", save_top_k=-1)])
    trainer.fit(Net(), loader())
    assert steps_of(location) == [8, 16]
    later = new_trainer(CheckpointIO(location))
    paths = {"best": trainer, io.best(): later, trainer.checkpoint_callback.best_model_path: later}
    for path, tester in paths.items():
        tester.test(net := Net(1), loader(), ckpt_path=path, verbose=False)
        assert bits(net) == fit(None, Net(), epochs=2)


def test_it_never_trains_from_scratch_over_checkpoints(location):
    fit(outdated := CheckpointIO(location), Net(), epochs=1)
    fit(CheckpointIO(location), Net(), epochs=2)
    for io in (CheckpointIO(location), outdated):
        with pytest.raises(sw.InvalidError, match=r"resume\(\)"):
            new_trainer(io).fit(Net(1, {0: pytest.fail}), loader())
    assert steps_of(location) == [4, 8]


def test_a_trainer_that_has_fitted_goes_on_without_a_path(location):
    trainer = new_trainer(CheckpointIO(location), epochs=1)
    trainer.fit(net := Net(), loader())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(net, loader())
    assert steps_of(location) == [4, 8]


def test_every_name_for_the_latest_checkpoint_resumes_and_others_are_refused(location):
    fit(CheckpointIO(location), Net(), epochs=1)
    first = sw.open(location).checkpoints()[0]
    for epoch, path in enumerate([first.path + "/", "last", location], 2):
        net = Net(1, {epoch - 2: pytest.fail})
        new_trainer(CheckpointIO(location), epoch).fit(net, loader(), ckpt_path=path)
    assert bits(net) == fit(None, Net())

    new_trainer(CheckpointIO(location)).test(net, loader(), ckpt_path=first.path, verbose=False)
    assert bits(net) == fit(None, Net(), epochs=1)
    (stock := new_trainer(None, epochs=1)).fit(Net(), loader())
    stock.save_checkpoint("old.ckpt")
    refused = [
        (location, first.path, f"start_from='{first.id}'"),
        (location, "old.ckpt", "does not start from"),
        (f"{location}2", first.path, "not this plug-in's run"),
    ]
    for run, path, words in refused:
        with pytest.raises(sw.InvalidError, match=words):
            new_trainer(CheckpointIO(run)).fit(Net(1, {1: pytest.fail}), loader(), ckpt_path=path)


def test_what_passes_the_plugin_by_is_named_before_the_first_step(location, capfd):
    class OwnWay(SingleDeviceStrategy):
        def save_checkpoint(self, *_, **__):
            pass

    sharded = new_trainer(CheckpointIO(location), devices=1)
    # A Trainer refuses to be made with it on CPUs.
    sharded._accelerator_connector.strategy = FSDPStrategy(
        sharded.accelerator, [], LightningEnvironment(), CheckpointIO(location)
    )
    wrapped = new_trainer(AsyncCheckpointIO(CheckpointIO(location)))
    for trainer, name in [(sharded, "FSDPStrategy"), (wrapped, "AsyncCheckpointIO")]:
        with pytest.raises(sw.UnsupportedError, match=name):
            trainer.fit(Net(hooks={0: pytest.fail}), loader())
    with pytest.raises(sw.UnsupportedError, match="not Fabric"):
        lightning.Fabric(accelerator="cpu", plugins=CheckpointIO(location))
    with pytest.raises(NotImplementedError, match="ModelParallelStrategy"):
        strategy = lightning.fabric.strategies.ModelParallelStrategy(print)
        lightning.Fabric(accelerator="cpu", strategy=strategy, plugins=CheckpointIO(location))
    fit(CheckpointIO(location), Net(), epochs=1, strategy=OwnWay())
    assert "OwnWay has its own save_checkpoint" in capfd.readouterr().err
    fit(CheckpointIO(f"{location}2"), Net(), epochs=1, enable_checkpointing=False)
    assert "checkpointing is off" in capfd.readouterr().err


def test_other_hyperparameters_are_named(location, capfd):
    for epochs, seed in [(1, 0), (2, 0), (3, 7)]:
        fit(CheckpointIO(location), Net(seed), epochs=epochs)
        assert ("hyperparameters: seed is 7 here and was 0" in capfd.readouterr().err) == bool(seed)


def test_it_has_no_name_that_a_subclass_could_clash_with(location):
    fit(io := CheckpointIO(location), Net(), epochs=1)
    added = set(dir(io)) - set(dir(lightning.pytorch.plugins.TorchCheckpointIO()))
    assert added == {"_CheckpointIO__stepwell", "__setstate__", "resume", "best"}


def test_an_exception_fails_the_run_and_the_last_save_lands(location, stepwell):
    with pytest.raises(ZeroDivisionError):
        fit(CheckpointIO(location), Net(hooks={1: lambda: 1 / 0}))
    assert steps_of(location) == [4]
    assert "ZeroDivisionError" in stepwell.status(location)["explanation"]


def test_it_goes_on_from_an_ordinary_checkpoint_file(location):
    trainer = new_trainer(None, epochs=2)
    trainer.fit(Net(), loader())
    trainer.save_checkpoint("old.ckpt")
    new_trainer(CheckpointIO(location)).fit(net := Net(1), loader(), ckpt_path="old.ckpt")
    assert bits(net) == fit(None, Net())
    assert steps_of(location) == [12, 16]


def test_a_score_counts_though_another_callback_saved_its_step_first(location):
    io = CheckpointIO(location, keep=sw.Keep(last=1, best="score", mode="min"))
    callbacks = [ModelCheckpoint(every_n_train_steps=2), ModelCheckpoint(monitor="score")]
    new_trainer(io, callbacks=callbacks).fit(Net(), loader())
    assert steps_of(location) == [8, 16]
    assert sw.open(location).best().metrics == {"score": 1}


def test_a_step_whose_first_save_failed_is_saved_again(location):
    io, limits = CheckpointIO(location), resource.getrlimit(resource.RLIMIT_FSIZE)

    class TooLargeAtFirst(Net):
        def on_train_epoch_start(self):
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))

        def val_dataloader(self):
            return loader()

        def validation_step(self, _batch):
            self.log("val_score", 3.0)

        def on_validation_start(self):
            with pytest.raises(sw.NoSpaceError):
                io._CheckpointIO__stepwell.fit.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    (net := TooLargeAtFirst()).register_buffer("ballast", torch.ones(2**19))
    callbacks = [ModelCheckpoint(every_n_train_steps=3), ModelCheckpoint(monitor="val_score")]
    try:
        fit(io, net, epochs=1, callbacks=callbacks, val_check_interval=3, num_sanity_val_steps=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sw.open(location).checkpoint(3).metrics == {"val_score": 3}


def test_weights_alone_go_to_a_file_and_the_run_still_resumes(location):
    weights = ModelCheckpoint("weights", monitor="score", save_weights_only=True)
    fit(CheckpointIO(location), Net(), epochs=2, callbacks=[weights, ModelCheckpoint()])
    assert [file.name for file in Path().rglob("*.ckpt")] == ["epoch=1-step=8.ckpt"]
    assert fit(CheckpointIO(location), Net(1, {1: pytest.fail})) == fit(None, Net())


def test_a_save_after_fit_writes_the_file_that_it_names(location, stepwell):
    trainer = new_trainer(CheckpointIO(location), epochs=2, max_steps=6)
    trainer.fit(net := Net(), loader())
    trainer.save_checkpoint("final.ckpt")
    assert bits(Net.load_from_checkpoint("final.ckpt")) == bits(net)
    assert stepwell.status(location)["state"] == "completed"


def test_the_end_is_saved_and_retires_neither_the_best_nor_the_name_of_the_last(location):
    def train(path, **options):
        callbacks = [ModelCheckpoint("files", monitor="score", save_last=True)]
        io = CheckpointIO(location, keep=sw.Keep(last=1))
        new_trainer(io, callbacks=callbacks, **options).fit(Net(), loader(), ckpt_path=path)

    train(None, epochs=3)
    assert steps_of(location) == [8, 12]
    train(os.path.realpath("files/last.ckpt"))
    assert steps_of(location) == [8, 16]


def test_a_subclass_and_the_modules_hooks_have_their_say(location):
    class Marking(CheckpointIO):
        def save_checkpoint(self, checkpoint, *more, **named):
            super().save_checkpoint(checkpoint | {"mark": 7}, *more, **named)

    class Partial(Net):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["layers.0.bias"]

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["layers.0.bias"] = torch.zeros(4)
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.0
            assert checkpoint["mark"] == 7 and 0 in checkpoint["optimizer_states"][0]["state"]

    fit(Marking(location), Partial(), epochs=1)
    assert "layers.0.bias" not in sw.open(location).latest().read()
    assert fit(Marking(location), Partial(), epochs=2)["layers.0.bias"] == bytes(16)


def test_hyperparameters_that_cannot_be_saved_are_refused_before_the_first_step(location):
    class Dropping(Net):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["hyper_parameters"]

    refused, dropping = Net(hooks={0: pytest.fail}), Dropping()
    refused.hparams.scale = dropping.hparams.scale = slice(2)
    with pytest.raises(sw.InvalidError, match=r"hyper_parameters\.scale"):
        fit(CheckpointIO(location), refused)
    fit(CheckpointIO(location), dropping, epochs=1)
    assert steps_of(location) == [4]


def test_a_save_on_an_exception_resumes(location):
    class Failing(Net):
        def on_train_batch_start(self, *_):
            assert self.global_step < 6

    callbacks = [ModelCheckpoint(save_on_exception=True)]
    with pytest.raises(AssertionError):
        fit(CheckpointIO(location), Failing(), callbacks=callbacks)
    fit(CheckpointIO(location), Net(1, {1: pytest.fail}), epochs=2)
    assert steps_of(location) == [4, 6, 8]


def test_the_tuner_leaves_the_run_alone(location):
    io = CheckpointIO(location)
    Tuner(new_trainer(io)).lr_find(Net(), loader(), num_training=3, update_attr=False)
    assert io.resume() is None
    assert not list(Path().rglob("*.ckpt"))
    fit(io, Net(), epochs=1)
    Tuner(new_trainer(io)).lr_find(Net(), loader(), num_training=3, update_attr=False)
    assert steps_of(location) == [4]


def test_only_what_happens_in_fit_decides_how_the_run_ends(location, stepwell):
    with pytest.raises(ZeroDivisionError):
        fit(CheckpointIO(location), Net(hooks={1: lambda: 1 / 0}))
    io = CheckpointIO(location)
    new_trainer(io).test(Net(), loader(), ckpt_path=io.resume(), verbose=False)
    assert stepwell.status(location)["state"] == "failed"
    try:
        raise MemoryError
    except MemoryError:
        fit(io, Net())
    assert stepwell.status(location)["state"] == "completed"


def test_options_that_would_do_nothing_are_refused(location):
    with pytest.raises(sw.InvalidError, match="ModelCheckpoint says when"):
        CheckpointIO(location, every=5)
    with pytest.raises(sw.InvalidError, match="start_from only rolls back"):
        CheckpointIO(location, start_from="other").resume()


def test_what_needs_files_is_named(location, capfd):
    with pytest.raises(sw.InvalidError, match="needs a file"):
        fit(CheckpointIO(location), Net(), callbacks=[ModelCheckpoint(save_last="link")])
    for kept in (1, 3):
        one_name = ModelCheckpoint(monitor="score", filename="best", save_top_k=kept)
        fit(CheckpointIO(f"{location}{kept}"), Net(), epochs=2, callbacks=[one_name])
        assert ("put {step} in its filename" in capfd.readouterr().err) == (kept == 3)


def test_two_ranks_resume(location):
    two = {"devices": 2, "strategy": "ddp_fork"}
    fit(CheckpointIO(location), Net(), epochs=2, **two)
    assert fit(CheckpointIO(location), Net(1), **two) == fit(None, Net(), **two)
    assert steps_of(location) == [2, 4, 6, 8]


def test_two_ranks_go_on_from_one_and_back(location):
    for epochs, ranks in enumerate(({}, {"devices": 2, "strategy": "ddp_fork"}, {}), 1):
        net = Net(epochs, {epochs - 2: pytest.fail})
        fit(CheckpointIO(location), net, epochs=epochs, **ranks)
    assert [checkpoint.ranks for checkpoint in sw.open(location).checkpoints()] == [1, 2, 1]
    assert bits(net) != bits(Net(3))


def test_a_hung_rank_is_named_before_the_first_save(location, capfd):
    def read_a_batch():
        if torch.distributed.get_rank() == 1:
            time.sleep(600)

    io = CheckpointIO(location, timeouts=sw.Timeouts(step=10))
    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        fit(io, Net(hooks={0: read_a_batch}), devices=2, strategy="ddp_fork")
    assert re.search(r"for rank 1 .*rank 1 is in `read_a_batch`", capfd.readouterr().err)


def test_a_run_of_format_1_resumes(location):
    resumed, stock = Net(1, {1: pytest.fail}), Net()
    fit(CheckpointIO(stored_run("lightning", location)), resumed)
    fit(None, stock)
    torch.testing.assert_close(resumed.layers[0].weight, stock.layers[0].weight, rtol=0, atol=1e-3)
