"""LayoutLMv3 inference on a page of 384 tokens."""

import torch
from transformers import LayoutLMv3Config, LayoutLMv3Model

from benchmarks.libraries.common import seed


def build(fixed: bool):
    seed()
    config = LayoutLMv3Config(
        vocab_size=1000,
        hidden_size=384,
        coordinate_size=64,
        shape_size=64,
        intermediate_size=1536,
        num_hidden_layers=3,
        num_attention_heads=6,
        visual_embed=False,
    )
    model, tokens = LayoutLMv3Model(config).eval(), torch.randint(3, 1000, (1, 384))
    corners = torch.randint(900, (1, 384, 2))
    boxes = torch.cat([corners, corners + 50], -1)
    return torch.no_grad()(lambda: model(input_ids=tokens, bbox=boxes).last_hidden_state)
