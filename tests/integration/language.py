"""Tiny language models and a tokenizer of words `w0` to `w196`, for the tests with TRL and sentence-transformers."""

import pytest
import torch

pytest.importorskip("trl")
import tokenizers
import transformers

from lightning_pergrad.huggingface import PerGradTrainerCallback

SIZES = {"vocab_size": 204, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
#: Without a learning rate, the model after training is the one that every step saw.
QUIET = {"output_dir": "out", "use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
QUIET |= {"report_to": "none", "learning_rate": 0.0, "num_train_epochs": 1, "per_device_train_batch_size": 4}
TEMPLATE = (
    "{% for m in messages %}<turn> {{ m.role }} {{ m.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant {% endif %}"
)


def tokenizer(template=TEMPLATE):
    words = ["<pad>", "<eos>", "<unk>", *(f"w{k}" for k in range(197)), "<turn>", "system", "user", "assistant"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: k for k, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def llama(kind=transformers.LlamaForCausalLM, seed=0, **more):
    torch.manual_seed(seed)
    return kind(transformers.LlamaConfig(**SIZES, pad_token_id=0, eos_token_id=1, initializer_range=0.3, **more))


def words(*numbers):
    return " ".join(f"w{number}" for number in numbers)


def log_probs(model, prompt, answer):
    """Of the answer's tokens, by the model's plain forward pass on this sequence alone."""
    tokens = torch.tensor(prompt + answer)
    logits = model(tokens[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[len(prompt) - 1 :, 0]


def norm_of(loss, model):
    grads = torch.autograd.grad(
        loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True, retain_graph=True
    )
    return torch.cat([grad.flatten() for grad in grads if grad is not None]).norm().item()


class Measured(PerGradTrainerCallback):
    """Strict, and keeps every step."""

    def __init__(self, **settings):
        super().__init__(strict=True, **settings)
        self.steps = []

    def on_step_end(self, args, state, control, **kwargs):
        assert self.last.uncovered == {}
        self.steps.append(self.last)

    def previews(self):
        table = self.samples()
        return dict(zip(table["sample"].tolist(), table.preview, strict=True))


def ids_of(step):
    return list(step.sample_ids.tolist() if torch.is_tensor(step.sample_ids) else step.sample_ids)
