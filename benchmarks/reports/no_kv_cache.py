"""Generates text greedily with a small decoder."""

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, past):
        q, k, v = self.qkv(self.norm(x)).view(1, x.shape[1], 3, 4, -1).permute(2, 0, 3, 1, 4)
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=past is None)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x), (k, v)


def build(fixed: bool):
    torch.manual_seed(0)
    embed, head = nn.Embedding(1000, 128), nn.Linear(128, 1000)
    layers = nn.ModuleList(Layer(128) for _ in range(3))
    prompt = torch.randint(1000, (1, 64))

    def decode(tokens, cache):
        x, kept = embed(tokens), []
        for layer, past in zip(layers, cache, strict=False):
            x, pair = layer(x, past)
            kept.append(pair)
        return head(x[:, -1:]).argmax(-1), kept

    @torch.no_grad()
    def step():
        text, new, cache = prompt, prompt, [None] * 3
        for _ in range(24):  # slow
            if fixed:
                new, cache = decode(new, cache)
            else:
                new, _ = decode(text, cache)  # slow
            text = torch.cat([text, new], 1)
        return text

    return step
