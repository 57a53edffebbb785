"""Well-known architectures at their real depth, from random configs: at full size, or so narrow that no arithmetic
is left, and a step takes as long as the host needs to issue it."""

import torch
import transformers as hf
from torch import nn

_NO_DROPOUT = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}
_NARROW = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
_WORDS = 64


class Logits(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, inputs):
        return self.model(inputs, **self.options).logits


def _language_model(model, size, length):
    return Logits(model, use_cache=False), *torch.randint(1, model.config.vocab_size, (2, size, length))


def gpt2(full=False, depth=12):
    narrow = {} if full else {"vocab_size": _WORDS, "n_embd": 16, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(n_layer=depth, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **narrow)
    return _language_model(hf.GPT2LMHeadModel(config), *((8, 1024) if full else (8, 12)))


def llama(full=False, depth=16):
    wide = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 128_256}
    narrow = {"vocab_size": _WORDS, "num_key_value_heads": 1, **_NARROW}
    config = hf.LlamaConfig(num_hidden_layers=depth, **(wide if full else narrow))
    return _language_model(hf.LlamaForCausalLM(config), *((4, 2048) if full else (8, 12)))


def bert(full=False, depth=12):
    config = hf.BertConfig(
        num_hidden_layers=depth, **_NO_DROPOUT, **({} if full else {"vocab_size": _WORDS, **_NARROW})
    )
    tokens = torch.randint(1, config.vocab_size, (32, 128) if full else (8, 12))
    return Logits(hf.BertForSequenceClassification(config)), tokens, torch.randint(2, tokens.shape[:1])


def vit(full=False):
    config = hf.ViTConfig(**({} if full else {"image_size": 12, "patch_size": 4, **_NARROW}))
    images = torch.randn(64 if full else 8, 3, config.image_size, config.image_size)
    return Logits(hf.ViTForImageClassification(config)), images, torch.randint(2, images.shape[:1])


def resnet50(full=False):
    config = hf.ResNetConfig(**({} if full else {"embedding_size": 4, "hidden_sizes": [8, 8, 16, 16]}))
    model, images = hf.ResNetForImageClassification(config), torch.randn((128, 3, 224, 224) if full else (8, 3, 32, 32))
    layout = torch.channels_last if full else torch.contiguous_format
    images = images.contiguous(memory_format=layout)
    return Logits(model.to(memory_format=layout)), images, torch.randint(2, images.shape[:1])


NARROW = {"GPT-2": gpt2, "Llama": llama, "BERT": bert, "ViT": vit, "ResNet-50": resnet50}
FULL_SIZE = {"GPT-2 small": gpt2, "BERT-base": bert, "ViT-B": vit, "ResNet-50": resnet50}
#: The examples, positions and width at which each transformer is really trained.
REAL_SHAPES = {"GPT-2": (8, 1024, 768), "Llama": (4, 2048, 2048), "BERT": (32, 128, 768), "ViT": (64, 197, 768)}
