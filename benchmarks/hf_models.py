"""Hugging Face models in training, built from small configs, so nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
    T5Config,
    T5ForConditionalGeneration,
    ViTConfig,
    ViTForImageClassification,
)

_IMAGE_CLASSES = 10


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    vocabulary: int
    batch: int
    length: int  # in tokens; an image has half as many pixels a side


SMALL = Size(width=128, layers=4, vocabulary=2000, batch=4, length=128)
TINY = Size(width=16, layers=1, vocabulary=50, batch=2, length=16)


@dataclass
class Setup:
    """All that a user would edit."""

    name: str
    size: Size = SMALL
    config: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    changes: list[Callable[[Any], Any]] = field(default_factory=list)  # each returns the model to train

    def build(self) -> Callable[[], torch.Tensor]:
        torch.manual_seed(0)
        model, batch = MODELS[self.name](self.size, self.config)
        for change in self.changes:
            model = change(model)
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, **self.optimizer)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            loss: torch.Tensor = model(**batch).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step


def _tokens(size: Size) -> dict[str, torch.Tensor]:
    tokens = torch.randint(size.vocabulary, (size.batch, size.length))
    mask = torch.ones_like(tokens)
    mask[0, size.length * 3 // 4 :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


def _images(size: Size) -> dict[str, torch.Tensor]:
    pixels = torch.randn(size.batch * 2, 3, size.length // 2, size.length // 2)
    return {"pixel_values": pixels, "labels": torch.randint(_IMAGE_CLASSES, (len(pixels),))}


def _stack(size: Size) -> dict[str, int]:
    return {"hidden_size": size.width, "num_hidden_layers": size.layers, "num_attention_heads": 4}


def _gpt2(size: Size, settings: dict[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
    shape = {"n_embd": size.width, "n_layer": size.layers, "n_head": 4, "vocab_size": size.vocabulary}
    config = GPT2Config(**shape, bos_token_id=0, eos_token_id=0, **settings)
    return GPT2LMHeadModel(config), _tokens(size)


def _bert(size: Size, settings: dict[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
    shape = {**_stack(size), "intermediate_size": 4 * size.width, "vocab_size": size.vocabulary}
    return BertForMaskedLM(BertConfig(**shape, **settings)), _tokens(size)


def _llama(size: Size, settings: dict[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
    shape = {**_stack(size), "intermediate_size": 3 * size.width, "vocab_size": size.vocabulary}
    config = LlamaConfig(**shape, num_key_value_heads=2, **settings)
    return LlamaForCausalLM(config), _tokens(size)


def _llama_eager(size: Size, settings: dict[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
    longer = Size(size.width, size.layers, size.vocabulary, size.batch // 2, size.length * 3)
    return _llama(longer, {"attn_implementation": "eager", **settings})


def _t5(size: Size, settings: dict[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
    shape = {"d_model": size.width, "d_kv": size.width // 4, "d_ff": 4 * size.width, "num_heads": 4}
    shape |= {"num_layers": max(size.layers // 2, 1), "vocab_size": size.vocabulary}
    config = T5Config(**shape, decoder_start_token_id=0, **settings)
    return T5ForConditionalGeneration(config), _tokens(size)


def _vit(size: Size, settings: dict[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
    shape = {**_stack(size), "intermediate_size": 4 * size.width, "image_size": size.length // 2}
    config = ViTConfig(**shape, patch_size=size.length // 16, num_labels=_IMAGE_CLASSES, **settings)
    return ViTForImageClassification(config), _images(size)


def _resnet(size: Size, settings: dict[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
    widths = [size.width // 2 * 2**stage for stage in range(size.layers)]
    shape = {"embedding_size": size.width // 4, "hidden_sizes": widths, "depths": [2] * size.layers}
    config = ResNetConfig(**shape, num_labels=_IMAGE_CLASSES, **settings)
    return ResNetForImageClassification(config), _images(size)


MODELS = {
    "gpt2": _gpt2,
    "bert": _bert,
    "llama": _llama,
    "llama-eager": _llama_eager,  # with the attention that transformers writes out, on longer texts
    "t5": _t5,
    "vit": _vit,
    "resnet": _resnet,
}
