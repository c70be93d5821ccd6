"""A small Llama answers a 256-token prompt with two tokens."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.libraries.common import seed


def build(fixed: bool):
    seed()
    config = LlamaConfig(
        vocab_size=32000, hidden_size=288, intermediate_size=768, num_hidden_layers=6, num_attention_heads=6
    )
    model, prompt = LlamaForCausalLM(config).eval(), torch.randint(3, 32000, (1, 256))
    mask = torch.ones_like(prompt)
    return lambda: model.generate(
        prompt, attention_mask=mask, max_new_tokens=2, do_sample=False, pad_token_id=0
    )
