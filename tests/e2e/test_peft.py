"""PEFT's adapters: their export, and what a save of a frozen base costs."""

import json
import runpy
import sys
from pathlib import Path

import peft
import pytest
import stepwell as sw
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from stepwell.transformers import add_tokenizer
from support.program import ROOT
from support.runs import save_one
from support.tiny_llama import TOKENS, base, lora, new_tokenizer, pretrained
from support.torch_ranks import on_ranks
from support.torch_state import assert_same_bits
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

pytestmark = pytest.mark.filterwarnings("ignore")
long = pytest.mark.long


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)


def resized():
    (model := base()).resize_token_embeddings(18)
    return lora(model)


def two_adapters():
    model = lora()
    model.add_adapter("other", peft.LoraConfig(r=3, task_type="CAUSAL_LM"))
    return model


def added_by_transformers():
    (model := base()).add_adapter(peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    return model


def with_config(config, **options):
    return lambda: peft.get_peft_model(base(), config(task_type="CAUSAL_LM", **options))


ADAPTERS = {
    "lora": lora,
    "modules_to_save": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "named": lambda: lora(name="french"),
    "dora": lambda: lora(use_dora=True),
    "resized": resized,
    "no_task": lambda: lora(task_type=None),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "tokens": lambda: lora(trainable_token_indices=[1, 3]),
    "two": two_adapters,
    "added": added_by_transformers,
    "ia3": with_config(peft.IA3Config),
    "prompt": with_config(peft.PromptTuningConfig, num_virtual_tokens=2),
}


def tune(location, make, layout="plain", steps=2, **options):
    torch.manual_seed(0)
    model = trained = make()
    if layout == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in [*model.get_base_model().model.layers, model]:
            fully_shard(module, mesh=mesh)
    elif layout == "ddp":
        trained = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.1)
    tokenizer = new_tokenizer()
    tokenizer.add_tokens(["new", "newer"] if make is resized else [])
    with sw.Run(location, **options) as run:
        run.track(model=trained, optimizer=optimizer)
        add_tokenizer(run, tokenizer)
        for _ in run.steps(steps):
            trained(TOKENS[:4], labels=TOKENS[:4]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def contents(folder):
    def config(file):
        fields = json.loads(file.read_text()) | {"inference_mode": None}
        return fields | {"target_modules": sorted(fields.get("target_modules") or ())}

    return {
        str(file.relative_to(folder)): config(file) if file.suffix == ".json" else load_file(file)
        for file in Path(folder).rglob("adapter_*")
    }


def check_export(location, model):
    sw.open(location).export("out", format="peft")
    model.save_pretrained("stock")
    stock, ours = contents("stock"), contents("out")
    assert stock and not Path("out/config.json").exists()
    assert_same_bits({name: ours[name] for name in stock}, stock)
    with_task = ours["adapter_config.json"]["task_type"]
    auto = peft.AutoPeftModelForCausalLM if with_task else peft.AutoPeftModel
    assert torch.equal(auto.from_pretrained("out")(TOKENS).logits, model.eval()(TOKENS).logits)


@pytest.mark.parametrize(
    "case", [pytest.param(n, marks=[long] * (i > 4)) for i, n in enumerate(ADAPTERS)]
)
def test_the_export_is_what_peft_saves_and_loads(location, case):
    pretrained()
    check_export(location, tune(location, ADAPTERS[case]))


@long
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("case", ["modules_to_save", "named", "dora", "resized"])
def test_it_is_the_same_from_several_ranks(location, case, layout):
    pretrained(tie_word_embeddings=case == "resized")
    on_ranks(3, tune, location, ADAPTERS[case], layout)
    sw.open(location).latest().load(model=(model := ADAPTERS[case]()))
    check_export(location, model)


def test_what_an_adapter_cannot_hold_is_named(location, capfd):
    pretrained()
    model = lora()
    model.get_base_model().model.norm.weight.requires_grad_(True)
    save_one(location, model=model)
    sw.open(location).export("out", format="peft")
    assert "such as 'base_model.model.model.norm.weight'" in capfd.readouterr().err
    config = with_config(peft.PromptEncoderConfig, num_virtual_tokens=2, encoder_hidden_size=4)
    save_one("prompts", model=config())
    with pytest.raises(sw.InvalidError, match="computes its prompts.*save_pretrained"):
        sw.open("prompts").export("other", format="peft")
    assert not Path("other").exists()


LARGE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}  # 32 MiB


@long
@pytest.mark.parametrize(("layout", "ranks"), [("plain", 1), ("ddp", 2), ("fsdp", 2)])
@pytest.mark.parametrize("copies", [1, 2])
def test_a_frozen_base_is_written_only_by_a_jobs_first_saves(location, layout, ranks, copies):
    pretrained(**LARGE)
    on_ranks(ranks, lambda: tune(location, lora, layout, 5, every=1, copies=copies))
    seen, written = set(), []
    for checkpoint in sw.open(location).checkpoints():
        files = {
            file.stat().st_ino: file.stat().st_size for file in Path(checkpoint.path).rglob("*")
        }
        written.append(sum(size for inode, size in files.items() if inode not in seen))
        seen |= files.keys()
    print("bytes written:", written)
    assert min(written[:copies]) > 32 * 2**20 and max(written[copies:]) < 2**19


@long
def test_in_a_bucket_the_base_is_neither_uploaded_again_nor_downloaded_for_an_export(
    bucket, environment, monkeypatch
):
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    pretrained(**LARGE)
    on_ranks(2, lambda: tune(bucket.location, lora, "ddp", 5, every=1))
    uploaded = sum(int(one.headers.get("content-length", 0)) for one in bucket.proxy.requests)
    assert 64 * 2**20 < uploaded < 67 * 2**20
    bucket.proxy.requests.clear()
    sw.open(bucket.location).export("out", format="peft")
    assert Path("out/tokenizer.json").exists()
    assert [one.path for one in bucket.proxy.requests if "-frozen-" in one.path] == []


@long
def test_the_example(location, monkeypatch):
    Path("text").write_text("a b c d e f g h " * 100)
    arguments = [location, "text", "out", "--model", pretrained(), "--steps", "3"]
    monkeypatch.setattr(sys, "argv", ["lora.py", *arguments])
    tuned = runpy.run_path(str(ROOT / "examples/lora.py"))["trainer"].model.eval()
    loaded = peft.PeftModel.from_pretrained(base(), "out")
    assert torch.equal(loaded(TOKENS).logits, tuned(TOKENS).logits)
    assert not torch.equal(loaded(TOKENS).logits, base()(TOKENS).logits)
