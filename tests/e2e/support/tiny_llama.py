"""A pretrained model to tune, and its adapters."""

import peft
import tokenizers
import torch
import transformers

SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 1}
TOKENS = torch.randint(16, (24, 8), generator=torch.Generator().manual_seed(0))


def pretrained(folder="base", **sizes):
    torch.manual_seed(0)
    settings = SIZES | {"num_hidden_layers": 1, "attention_dropout": 0.1} | sizes
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).save_pretrained(folder)
    new_tokenizer().save_pretrained(folder)
    return folder


def new_tokenizer():
    words = {word: index for index, word in enumerate(["end", *"abcdefghijklmno"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "end"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="end", pad_token="end"
    )


def base():
    return transformers.AutoModelForCausalLM.from_pretrained("base")


def lora(model=None, name="default", **options):
    settings = {"r": 2, "task_type": "CAUSAL_LM", "lora_dropout": 0.1} | options
    return peft.get_peft_model(model or base(), peft.LoraConfig(**settings), name)
