"""Stock architectures of transformers, timm and torchvision at tiny sizes. Nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import nn
from torchvision import models

_WORDS, _LENGTH, _PIXELS = 64, 12, 32


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    inputs: Callable[[], dict[str, Any]]


def _tokens() -> dict[str, Any]:
    mask = torch.ones(2, _LENGTH, dtype=torch.long)
    mask[0, -3:] = 0
    return {"input_ids": torch.randint(3, _WORDS, mask.shape), "attention_mask": mask}


def _token_pairs() -> dict[str, Any]:
    return _tokens() | {"decoder_input_ids": torch.randint(3, _WORDS, (2, _LENGTH // 2))}


def _images(name: str = "x", pixels: int = _PIXELS) -> dict[str, Any]:
    return {name: torch.randn(4, 3, pixels, pixels)}


def _transformer(kind: str, **own: Any) -> nn.Module:
    config = transformers.AutoConfig.for_model(kind)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": _WORDS, "image_size": _PIXELS}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    known = {config.attribute_map.get(name, name): size for name, size in sizes.items()}
    settings = {name: size for name, size in known.items() if name in vars(config)} | own
    # Attention as the library writes it out, which leaves more to rewrite.
    model: nn.Module = transformers.AutoModel.from_config(
        type(config)(**settings), attn_implementation="eager"
    )
    return model


_DECODER = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_TEXT: dict[str, dict[str, Any]] = {
    **{kind: {} for kind in ("bert", "roberta", "electra", "mpnet", "deberta-v2", "roformer", "convbert")},
    **{kind: {} for kind in ("gpt2", "gpt_neox", "bloom", "falcon", "llama", "gemma2", "qwen3", "phi")},
    "albert": {"embedding_size": 16},
    "distilbert": {"hidden_dim": 48},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "layerdrop": 0.3},
    "xlnet": {"d_head": 8, "d_inner": 48},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": {"state_size": 4},
}
_TEXT_TO_TEXT: dict[str, dict[str, Any]] = {"t5": {"d_kv": 8, "d_ff": 48, "num_layers": 1}, "bart": _DECODER}
_VISION: dict[str, dict[str, Any]] = {
    "vit": {"patch_size": 8},
    "beit": {"patch_size": 8, "use_relative_position_bias": True},
    "dinov2": {"patch_size": 8},
    "clip_vision_model": {"patch_size": 8},
}
_TOKENS = {"img_size": _PIXELS, "embed_dim": 32, "depth": 2, "num_heads": 4, "patch_size": 8}
_STAGES = {"img_size": _PIXELS, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 4), "window_size": 4}
_TIMM: dict[str, dict[str, Any]] = {
    "vit_tiny_patch16_224": _TOKENS,
    "cait_xxs24_224": _TOKENS,
    "xcit_nano_12_p8_224": _TOKENS,
    "eva02_tiny_patch14_224": _TOKENS,
    "swin_tiny_patch4_window7_224": _STAGES,
    "swinv2_tiny_window8_256": _STAGES,
    "convit_tiny": {"img_size": _PIXELS, "depth": 2, "local_up_to_layer": 1, "patch_size": 8},
    "convnextv2_atto": {"depths": (1, 1, 1, 1), "dims": (8, 16, 24, 32)},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 40, 32)},
    "res2net50_26w_4s": {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)},
    **{name: {} for name in ("test_efficientnet", "test_nfnet", "test_byobnet")},
}
_TORCHVISION: dict[str, Callable[[], nn.Module]] = {
    "resnet": partial(models.ResNet, models.resnet.BasicBlock, [1, 1, 1, 1]),
    "densenet": partial(models.DenseNet, 8, (3, 3), 16, drop_rate=0.1),
    "shufflenet": partial(models.ShuffleNetV2, [2, 2, 2], [8, 16, 32, 64, 64]),
    "squeezenet": models.squeezenet1_1,
    "mobilenet": partial(models.MobileNetV2, inverted_residual_setting=[[1, 16, 1, 1], [2, 24, 2, 2]]),
    "vit": partial(models.VisionTransformer, _PIXELS, 8, 2, 4, 32, 48, dropout=0.1),
    "swin": partial(models.SwinTransformer, [4, 4], 16, [2, 1], [2, 4], [4, 4]),
    "convnext": partial(models.ConvNeXt, [models.convnext.CNBlockConfig(16, None, 2)], 0.1),
}

ARCHITECTURES = {
    **{
        f"transformers/{kind}": Architecture(partial(_transformer, kind, **own), inputs)
        for family, inputs in (
            (_TEXT, _tokens),
            (_TEXT_TO_TEXT, _token_pairs),
            (_VISION, partial(_images, "pixel_values")),
        )
        for kind, own in family.items()
    },
    **{
        f"timm/{name}": Architecture(partial(timm.create_model, name, drop_path_rate=0.1, **own), _images)
        for name, own in _TIMM.items()
    },
    **{f"torchvision/{name}": Architecture(build, _images) for name, build in _TORCHVISION.items()},
}
