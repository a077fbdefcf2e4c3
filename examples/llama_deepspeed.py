"""Trains a small Llama on a file's bytes, with DeepSpeed's ZeRO.

deepspeed --num_gpus 2 llama_deepspeed.py runs/llama book.txt
stepwell launch -n 4 -- python llama_deepspeed.py runs/llama book.txt --stage 2  # goes on from it
stepwell export runs/llama tuned/
"""

import argparse
from pathlib import Path
from typing import Any

import deepspeed
import stepwell
import stepwell.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"hidden_size": 32, "intermediate_size": 60, "num_hidden_layers": 2}
CONFIG = AutoConfig.for_model(
    "llama", vocab_size=256, num_attention_heads=4, tie_word_embeddings=True, **SIZES
)


def train(args: argparse.Namespace) -> None:
    device = stepwell.torch.init_process_group()
    config = {
        "train_batch_size": args.batch,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 100_000},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 20}},
    }
    torch.manual_seed(0)
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(CONFIG)
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8)
    samples = text.unfold(0, args.length, args.length)
    batches = stepwell.Batches(len(samples), args.batch, drop_last=True)

    with stepwell.Run(args.run, every=args.every) as run:
        run.track(model=engine, data=batches)
        for _ in run.steps(args.steps):
            batch = samples[next(batches)].to(device, torch.long)
            for tokens in batch.chunk(engine.gradient_accumulation_steps()):
                loss = engine(tokens, labels=tokens).loss
                engine.backward(loss)
                engine.step()
            run.log(loss=loss.item())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("text", type=Path)
parser.add_argument("--stage", type=int, default=3, help="of ZeRO")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch", type=int, default=24, help="of all ranks together")
parser.add_argument("--length", type=int, default=32, help="bytes in a sample")
parser.add_argument("--every", default="1 min", help="how often to save")
parser.add_argument("--local_rank", help="which the deepspeed launcher passes")

if __name__ == "__main__":
    train(parser.parse_args())
