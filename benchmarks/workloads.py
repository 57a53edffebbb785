"""The models that are timed. The first four avoid what would keep a peer from running at all."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    """A causal pre-norm transformer layer, with heads of 64."""

    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        heads = (part.unflatten(2, (-1, 64)).transpose(1, 2) for part in self.project(hidden).chunk(3, 2))
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class Transformer(nn.Module):
    """Predicts a token at every position, or one of `classes` at the last."""

    def __init__(self, vocabulary, width, depth, length, classes):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layers = nn.Sequential(*[Layer(width) for _ in range(depth)], nn.LayerNorm(width))
        self.head, self.classes = nn.Linear(width, classes or vocabulary, bias=False), classes

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device).repeat(tokens.shape[0], 1)
        hidden = self.layers(self.words(tokens) + self.places(places))
        return self.head(hidden[:, -1] if self.classes else hidden)


class Stage(nn.Module):
    """A residual block that halves the map where it doubles the channels."""

    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        first = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.GroupNorm(8, after)
        second = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.GroupNorm(8, after)
        self.long = nn.Sequential(*first, nn.ReLU(), *second)
        self.short = nn.Identity() if stride == 1 else nn.Conv2d(before, after, 1, stride, bias=False)

    def forward(self, maps):
        return (self.long(maps) + self.short(maps)).relu()


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def mlp():
    hidden = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(1024, 10)), torch.randn(256, 784), torch.randint(10, (256,))


def resnet():
    stages = itertools.starmap(Stage, itertools.pairwise((64, 64, 128, 256, 512)))
    model = nn.Sequential(nn.Conv2d(3, 64, 3, 1, 1), *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    return model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def transformer(size=4, length=64, depth=2, width=256, vocabulary=2048, classes=0):
    tokens = torch.randint(vocabulary, (size, length))
    targets = torch.randint(classes, (size,)) if classes else torch.randint_like(tokens, vocabulary)
    return Transformer(vocabulary, width, depth, length, classes), tokens, targets


def distilgpt2(lora=False):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(
            model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
        )
    return Logits(model).train(), *torch.randint(50_257, (2, 4, 128))


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


WORKLOADS = {
    "mlp": mlp,
    "finetune": lambda: transformer(size=16, length=128, depth=2, width=768, vocabulary=8192, classes=2),
    "pretrain": lambda: transformer(size=8, length=512, depth=4, width=256, vocabulary=4096),
    "resnet": resnet,
    "distilgpt2": distilgpt2,
    "LoRA": lambda: distilgpt2(lora=True),
}
SCALING = {
    "base": transformer,
    "batch×10": lambda: transformer(size=40),
    "length×10": lambda: transformer(length=640),
    "depth×10": lambda: transformer(depth=20),
}
