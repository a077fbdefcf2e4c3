"""Fine-tunes a language model on the lines of a text file with TRL, under any launcher.

It takes the arguments of SFTConfig, such as --fsdp or --deepspeed zero.json.

stepwell launch -n 2 -- python trl_sft.py --location runs/sft --text book.txt --fsdp
"""

from pathlib import Path

import stepwell.torch
import stepwell.transformers
import trl
from datasets import Dataset
from transformers import HfArgumentParser


class Trainer(stepwell.transformers.Trainer, trl.SFTTrainer):  # type: ignore[misc]
    pass


stepwell.torch.init_process_group()  # before the arguments, which look for the other ranks
parser = HfArgumentParser(trl.SFTConfig, description=__doc__)
parser.add_argument("--location", required=True)  # torchrun would take --run for its own
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
config, args = parser.parse_args_into_dataclasses()

lines = [line for line in args.text.read_text("utf-8-sig").splitlines() if line.strip()]
trainer = Trainer(
    model=args.model,
    args=config,
    train_dataset=Dataset.from_dict({"text": lines}),
    location=args.location,
    run_options={"every": "10 min"},
)
trainer.train()  # resumes by itself
trainer.end()
