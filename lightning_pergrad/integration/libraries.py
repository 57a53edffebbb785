"""What is known of the batches of TRL and sentence-transformers, in the terms of any other batch.

Neither library is imported: their classes are recognised by name.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_pergrad.base.library_internals import GENERATE, prepared_dataset, prepares_its_dataset
from lightning_pergrad.integration.lineage import LENGTHS
from lightning_pergrad.samples.conversations import Exchange, common_length

_DOCUMENTS = "trl.trainer.sft_trainer.DataCollatorForLanguageModeling"
_FLATTENING = "transformers.data.data_collator.DataCollatorWithFlattening"
_UNPAIRED = "trl.trainer.kto_trainer.DataCollatorForUnpairedPreference"
_PAIRS = {
    "trl.trainer.dpo_trainer.DataCollatorForPreference",
    "trl.trainer.reward_trainer.DataCollatorForPreference",
}
#: These leave each item in its place. A subclass may not, and is checked like any other `collate_fn`.
_IN_ORDER = {
    _DOCUMENTS,
    _FLATTENING,
    *_PAIRS,
    _UNPAIRED,
    "trl.trainer.utils.identity",
    "sentence_transformers.sentence_transformer.data_collator.SentenceTransformerDataCollator",
    "sentence_transformers.sparse_encoder.data_collator.SparseEncoderDataCollator",
}
#: These give one completion for each prompt, in order.
_GENERATORS = {f"trl.trainer.{name.lower()}_trainer.{name}Trainer.{GENERATE}" for name in ("GRPO", "RLOO")}


def _name(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def _kinds(value: Any) -> set[str]:
    return set(map(_name, type(value).__mro__))


def implied_settings(trainer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """What an example is under this Trainer's collator, unless the `given` settings say."""
    collator, kinds = trainer.data_collator, _kinds(trainer.data_collator)
    if "packed" in given or any(given.get(name) is not None for name in ("examples", "batch_size")):
        return {}
    if kinds & _PAIRS:
        return {"examples": pairs}
    if _FLATTENING in kinds or (_DOCUMENTS in kinds and (collator.padding_free or has_packed_rows(trainer))):
        return {"packed": True}
    return {}


def has_packed_rows(trainer: Any) -> bool:
    """Whether an item of its dataset lists several documents. A stream may not know its columns."""
    if getattr(trainer.args, "packing", False) and getattr(trainer.args, "packing_strategy", "").startswith("bfd"):
        return True
    return LENGTHS in (getattr(trainer.train_dataset, "column_names", None) or ())


def pairs(batch: Mapping[str, Any]) -> dict[Tensor, Any]:
    """The chosen sequences come first, and then the rejected ones in the same order."""
    rows = len(batch["input_ids"])
    owners = np.tile(np.arange(rows // 2), 2)
    return {value: owners for value in batch.values() if isinstance(value, Tensor) and value.shape[:1] == (rows,)}


def tokenized(trainer: Any, rows: Any) -> Any:
    """A dataset or a list of rows in the form that the Trainer was given, as its collator takes them."""
    if not prepares_its_dataset(trainer):
        return rows
    names = rows[0] if isinstance(rows, list) else getattr(rows, "column_names", None)
    if names is None or any(name.endswith("_ids") for name in names):
        return rows
    import datasets

    prepared = prepared_dataset(trainer, datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows)
    if len(prepared) != len(rows):
        raise ValueError(f"The Trainer makes {len(prepared)} rows of the {len(rows)} queries. Some may be too long.")
    return prepared


def keeps_order(collate: Any, examples: Callable[..., Any] | None) -> bool:
    """Whether the examples are known to be in the order of the loader's items. The user's `examples` may not be."""
    if _name(collate) == "transformers.trainer_utils.RemoveColumnsCollator":
        collate = collate.data_collator
    return _name(collate) in _IN_ORDER and examples in (None, pairs)


def exchange_reader(trainer: Any) -> Callable[[Any], Exchange | None] | None:
    """What finds the texts in an example of this Trainer, or in an item of its dataset."""
    collator = _kinds(trainer.data_collator)
    if generates(trainer):
        return _completion
    if collator & _PAIRS:
        return _pair
    if _UNPAIRED in collator:
        return _judged
    return _embedded if any(kind.startswith("sentence_transformers.") for kind in collator) else None


def _tokens(ids: Any, mask: Any = None) -> list[int]:
    """Those that the mask selects. An item of a dataset has lists or arrays, and no masks."""
    ids = np.asarray(ids, int)
    return list((ids if mask is None else ids[np.asarray(mask) != 0]).tolist())


def _pair(example: Mapping[str, Any]) -> Exchange | None:
    """Under reward training nothing marks the prompt, so it is what the two sequences begin with."""
    names, prompt = ("chosen", "rejected"), _tokens(example.get("prompt_ids", []))
    if "chosen_ids" in example:
        texts = [prompt + _tokens(example[f"{name}_ids"]) for name in names]
    elif example["input_ids"].ndim == 2:
        texts = list(map(_tokens, example["input_ids"], example["attention_mask"]))
        if "completion_mask" in example:
            prompt = _tokens(example["input_ids"][0], example["attention_mask"][0] - example["completion_mask"][0])
    else:  # The settings have made each sequence an example.
        return None
    shared = common_length(*texts, prompt or texts[0])
    return Exchange(texts[0][:shared], {name: text[shared:] for name, text in zip(names, texts, strict=True)})


def _judged(example: Mapping[str, Any]) -> Exchange:
    """KTO's `KL_` fields have the prompt with another row's completion."""
    caption = "desirable" if example["label"] else "undesirable"
    if "prompt_ids" in example:
        return Exchange(_tokens(example["prompt_ids"]), {"": _tokens(example["completion_ids"])}, caption)
    ids, answer = example["input_ids"], example["completion_mask"]
    return Exchange(_tokens(ids, example["attention_mask"] - answer), {"": _tokens(ids, answer)}, caption)


def _completion(example: Mapping[str, Any]) -> Exchange | None:
    if not {"prompt_ids", "completion_ids"} <= example.keys():
        return None
    prompt, completion = (_tokens(example[f"{x}_ids"], example.get(f"{x}_mask")) for x in ("prompt", "completion"))
    caption = f"advantage {example['advantages'].mean():.3g}" if "advantages" in example else ""
    return Exchange(prompt, {"completion": completion}, caption)


def _embedded(example: Mapping[str, Any]) -> Exchange | None:
    """Each column of text has become fields that begin with its name."""
    names = [key.removesuffix("_input_ids") for key in example if key.endswith("_input_ids")]
    texts = {name: _tokens(example[f"{name}_input_ids"], example.get(f"{name}_attention_mask")) for name in names}
    label = example.get("label")
    caption = f"label {label.item():.4g}" if isinstance(label, Tensor) and label.numel() == 1 else ""
    return Exchange([], texts, caption) if texts else None


def generates(trainer: Any) -> bool:
    """Whether the Trainer trains on completions that it samples for its loader's prompts."""
    return hasattr(trainer, GENERATE)


def generates_in_order(trainer: Any) -> bool:
    return _name(getattr(type(trainer), GENERATE)) in _GENERATORS
