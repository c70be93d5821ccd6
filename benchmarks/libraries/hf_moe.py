"""A small Qwen3-MoE (128 experts, 8 active) generates four tokens."""

import sys

import torch

from benchmarks.libraries.common import seed

sys.modules["kernels"] = None  # optional, and a current release does not import with this huggingface_hub
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM


def build(fixed: bool):
    seed()
    config = Qwen3MoeConfig(
        vocab_size=1000,
        hidden_size=256,
        moe_intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model, prompt = Qwen3MoeForCausalLM(config).eval(), torch.randint(3, 1000, (1, 8))
    mask = torch.ones_like(prompt)
    return lambda: model.generate(
        prompt, attention_mask=mask, max_new_tokens=4, do_sample=False, pad_token_id=0
    )
