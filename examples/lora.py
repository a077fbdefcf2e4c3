"""Trains a LoRA adapter on a text file, and exports it for PEFT.

python lora.py runs/lora book.txt adapter/
"""

import argparse
from pathlib import Path

import peft
import stepwell
import stepwell.transformers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("text", type=Path)
parser.add_argument("adapter")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text(), verbose=False).input_ids)
base = AutoModelForCausalLM.from_pretrained(args.model)

trainer = stepwell.transformers.Trainer(
    model=peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8)),
    args=TrainingArguments(max_steps=args.steps, learning_rate=1e-3, save_total_limit=2),
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)],
    processing_class=tokenizer,
    location=args.run,
)
trainer.train()

if trainer.is_world_process_zero():
    stepwell.open(args.run).export(args.adapter, format="peft", overwrite=True)
