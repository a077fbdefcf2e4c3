"""Hugging Face's Trainer on a tiny GPT-2. As a script: is stopped, resumes, and compares."""

import os
import signal
import sys

import stepwell
import stepwell.transformers
import tokenizers
import torch
import transformers

TOKENS = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


class AtStep(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


def new_trainer(location, *callbacks, seed=0, run_options=None, **changes):
    """Without a location, it is the stock one. Alone, an epoch has 4 steps."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    arguments = {
        "output_dir": "trainer-output",
        "num_train_epochs": 3,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "warmup_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "steps" if location else "no",
        "save_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    common = {
        "model": transformers.GPT2LMHeadModel(config),
        "args": transformers.TrainingArguments(**arguments | changes),
        "train_dataset": DATA,
        "eval_dataset": [{"input_ids": row, "labels": row} for row in TOKENS[:4].flip(1)],
        "callbacks": list(callbacks),
    }
    if not location:
        return transformers.Trainer(**common)
    return stepwell.transformers.Trainer(**common, location=location, run_options=run_options)


def pretrained(folder, seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        **sizes | {"attention_dropout": 0.1} | changes, num_hidden_layers=1
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = {word: index for index, word in enumerate(["end", *"abcdefgh"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "end"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="end", pad_token="end"
    ).save_pretrained(folder)
    return folder


def bits(model):
    return {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}


def preempt_rank_1():
    if torch.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGUSR1)


if __name__ == "__main__":
    length = {"num_train_epochs": 20, "save_strategy": "no"}
    stock = new_trainer(None, **length)
    stock.train()
    try:
        new_trainer(sys.argv[1], AtStep(1, preempt_rank_1), **length).train()
    except stepwell.Stopped as stopped:
        print(f"stopped at step {stopped.step}")
    resumed = new_trainer(sys.argv[1], seed=1, **length)
    resumed.train()
    assert bits(resumed.model) == bits(stock.model)
    print("resumed to the same bits")
    torch.distributed.destroy_process_group()
