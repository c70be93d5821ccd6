"""DoRA fine-tuning of a small Llama."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.libraries.common import seed, trainer


def build(fixed: bool):
    seed()
    config = LlamaConfig(
        vocab_size=1000, hidden_size=512, intermediate_size=1376, num_hidden_layers=2, num_attention_heads=8
    )
    tokens = torch.randint(1000, (2, 128))
    model = get_peft_model(
        LlamaForCausalLM(config), LoraConfig(r=8, use_dora=True, target_modules="all-linear")
    )
    return trainer(model, lambda: model(input_ids=tokens, labels=tokens).loss)
