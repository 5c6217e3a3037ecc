"""Inference-style code normalises embeddings with /= and is then reused for fine-tuning."""

import torch
import torch.nn.functional as F
from torch import nn


def embed(encoder, x):
    features = encoder(x)
    features /= features.norm(dim=-1, keepdim=True)  # <- saved # <- written
    return features


def embed_fixed(encoder, x):
    features = encoder(x)
    return features / features.norm(dim=-1, keepdim=True)


def train(embed):
    torch.manual_seed(0)
    images, texts = nn.Linear(6, 4), nn.Linear(5, 4)
    logits = embed(images, torch.randn(3, 6)) @ embed(texts, torch.randn(3, 5)).T
    F.cross_entropy(10 * logits, torch.arange(3)).backward()
    return [images.weight.grad, texts.weight.grad]


def broken():
    return train(embed)


def fixed():
    return train(embed_fixed)
