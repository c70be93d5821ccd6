"""BERT-mini fine-tuning."""

import torch
from transformers import BertConfig, BertForSequenceClassification

from benchmarks.libraries.common import seed, trainer


def build(fixed: bool):
    seed()
    config = BertConfig(
        vocab_size=5000, hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
    )
    model, tokens, labels = (
        BertForSequenceClassification(config),
        torch.randint(5000, (4, 96)),
        torch.randint(2, (4,)),
    )
    return trainer(model, lambda: model(input_ids=tokens, labels=labels).loss)
