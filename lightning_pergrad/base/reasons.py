"""Why something is not measured, or not exact. Code branches on the `Cause`, and only a message uses its sentence."""

import enum
import re
from typing import NamedTuple


class Cause(enum.Enum):
    """Each value is a sentence for the user, in which `{}` stands for a detail."""

    # Why a parameter is left out. Each ends with what to do.
    NO_BATCH = "the loss could not be traced to the batch. Run the forward pass inside the block, on the batch given"
    UNTRACED = (
        "it is used on data that could not be traced to the batch. Put that data in the batch, or exclude the parameter"
    )
    LOST = (
        "its rows could not be traced to examples, because {}. If that code keeps examples apart, say so with "
        "lightning_pergrad.keeps_examples_apart"
    )
    UNOWNED_ROWS = "some of its rows belong to no one example. Exclude it, or apply it before the rows are mixed"
    POOLED = "it is used after the examples were pooled, so no example has a gradient of its own. Exclude it"
    FUSED = (
        "a custom function computes the loss from it in one piece, which hides each example's part. Use an unfused "
        "loss, or exclude it"
    )
    COSTLY_HEAD = (
        "it is the weight of a fused head with {}, which would have to run again for each example. Exclude the weight, "
        "or leave that option out"
    )
    APART = "it is used apart from every example. Add that term to the loss before the loss is watched, or exclude it"
    NOISE = "it is applied to noise whose rows belong to no one example. Exclude it"
    COMPLEX = "it works on complex numbers, which are not supported. Exclude it"
    FLOAT8 = (
        "its gradient is rounded to float8 with one scale for the batch, so it is no sum over examples. Exclude it, "
        "or keep that layer in bfloat16 with torchao's module_filter_fn"
    )
    NO_RULE = "{}, and the fallback is off. Pass fallback=True, or give it a rule with register_rule"
    BAD_RULE = "{}. Correct the rule"
    UNSAFE_BACKWARD = "it cannot be run once for each example, as {}. Give it a rule with register_rule"
    SAVED_HOOKS = (
        "its inputs were saved through saved_tensors_hooks that may not unpack twice. Use save_on_cpu or "
        "checkpointing for that layer, or exclude it"
    )
    HIDDEN_WRITE = (
        "it is written into a view in place, inside a checkpoint or a custom function. Make that operation out of place"
    )
    OVERWRITTEN = (
        "an input or gradient of one of its uses was overwritten during the backward pass. Have the hook or custom "
        "function that does so work on a copy"
    )
    TOO_LARGE = "it is used more than once, and holding its gradients would take {}. Use a smaller batch, or exclude it"
    WRONG_SUM = (
        "its shares do not sum to its gradient: a hook, a custom backward that is not linear, or an unseen use changed "
        "it. Make that change after the backward pass, or exclude it"
    )
    SECOND_PASS = (
        "a second backward pass reached it after the factors of the first were freed. Pass several_backwards=True to "
        "capture; the callback and Monitor allow for it from the next step on"
    )
    PIECES = (
        "the loss caches its gradient and backpropagates it in pieces, and {}. Use it alone, with a mini_batch_size "
        "and a batch that fits, or use the loss without the cache"
    )
    UNWATCHED = (
        "its gradient came from a backward pass or an operation that was not followed. Watch every loss that is "
        "backpropagated (under a Trainer, use manual_backward), or exclude it"
    )
    TAKEN = (
        "its gradient was there before the measured backward passes, or another optimizer took it first. Zero the "
        "gradients after each step"
    )
    LOOSE_OPERATOR = (
        "TorchScript or an extension ran that earlier steps did not, and was not followed. It is from the next step "
        "on, so nothing needs doing"
    )
    CHANGED_BLOCK = (
        "one of the model's blocks did something else than on earlier steps, and was not followed. It is from the next "
        "step on, so nothing needs doing"
    )
    NEW_COMPILED_CODE = (
        "compiled code ran that earlier steps did not. It is followed from the next step on, so nothing needs doing"
    )
    UNKNOWN_COMPILER = (
        "compiled code cannot be followed {}. Use a later lightning-pergrad or an earlier torch, or do not compile"
    )
    NOT_EXPORTED = (
        "a compiled graph had reduced its gradients before another use, a hook or a check needed them. That is "
        "allowed for from the next step on, so nothing needs doing"
    )
    WRONG_KERNEL = (
        "the kernel that formed its shares did not agree with the library's gradient, which training was given. That "
        "kernel is no longer used for this shape. Please report this, with your GPU and versions"
    )
    FAILED = "measuring failed in {}. Please report this, with the traceback that strict=True gives"

    # How examples influence each other.
    MIXED = "{} mixes the examples of a batch"
    COMBINED = "{} combines different examples"
    MAY_INTERACT = "examples may interact: {}"
    BENT_LOSS = "the loss is not a sum over examples: {} acts on values pooled over the batch"
    TOKEN_MEAN = "the loss is a mean over targets, and examples have unequal numbers or weights of them"
    SHARED_NOISE = "noise with as many rows as the batch is shared among the examples"

    # Why the examples have no losses.
    LOSS_UNREAD = "the loss cannot be split among the examples, as {}. Give each one's with record_losses"

    # Why a compiled graph runs eagerly when it is measured.
    VALUES = "it moves rows between examples by the values of an index"
    RAGGED = "the owners of its inputs' rows change from batch to batch"
    TOKENS_MEET = "the tokens of its packed rows meet other than in a fused attention under a mask"
    WEIGHT_OUTPUT = "one of its outputs is computed from weights alone"
    NOT_FAKE = "it cannot be followed at compile time ({})"
    SLOW = "it applies {} to a parameter, for which there is no rule"
    TOO_MANY = "it would have to be compiled again for too many kinds of batch"
    NO_TENSORS = "the batch has no tensor to follow"

    # Why a step has no variance.
    INCOMPLETE = "a part of the step could not be measured, so its examples are missing"
    COMMUNICATION_HOOK = "DDP reduces gradients through a communication hook, so their mean is not known exactly"
    INEXACT_REDUCTION = "with {}, DeepSpeed may not keep the mean of the ranks' gradients"
    NOT_AVERAGED = ".grad is not the mean of the ranks' gradients when the backward pass ends"
    STRAY = "the gradients held more than the measured backward passes, as when they are not zeroed after a step"
    RANKS_DIFFER = "the ranks' gradients differ after the backward pass, so they were not averaged in it"
    CHANGED_IN_BACKWARD = "a hook works on .grad during the backward pass, as an optimizer that steps there does"
    LATE_PASS = (
        "a further backward pass reached .grad before the optimizer did, and the norms lack it. Run all of a batch's "
        "passes in training_step with manual_backward, or in its capture block with watch"
    )
    CHANGED_BY_HAND = (
        ".grad was replaced or added to after the backward pass, so the optimizer got another gradient than the one "
        "that the norms are of. To have that one's variance, change .grad after on_before_optimizer_step or "
        "monitor.step()"
    )
    PARTED = "the ranks no longer exchange their examples ({}), so each measures only its own"
    UNRESOLVED = "the examples' gradients agree so closely that the variance is below its rounding error"

    # Why there is no noise scale, other than that steps have no variance.
    COUPLED = "{}, so one batch cannot show how its gradient would scatter. Accumulate two or more for each step"
    RANKS_COUPLED = (
        "{}, perhaps across ranks, so no two parts of a step are known to be independent. Measure it in one process, "
        "and accumulate two or more batches for each step"
    )
    NO_LAGS = (
        "a step's examples depend on each other, and successive steps cannot stand in for them, because {}. "
        "Accumulate two or more batches for each step"
    )
    NOT_RANDOM = (
        "batches are not random draws from the data: {}. What they share would pass for signal, or their balance for "
        "noise. Measure it on shuffled data"
    )
    ONE_EXAMPLE = "a step has only one example, and so no variance. Use a larger batch, or accumulate several"


_SIGNS = {"add": "+", "sub": "-", "rsub": "-", "mul": "*", "div": "/", "pow": "**", "mm": "@", "bmm": "@", "mv": "@"}
#: The parameter's own name says more than these.
_USUAL = frozenset({"Addmm", "Mm", "Bmm", "Convolution", "Embedding", "NativeLayerNorm", "Add", "Mul"})


class Reason(NamedTuple):
    cause: Cause
    detail: str = ""
    #: The operation at which it arose.
    where: str = ""

    def __str__(self) -> str:
        sentence = self.cause.value.format(self.detail)
        return f"in {self.where}, {sentence}" if self.where and self.where not in _USUAL else sentence


class Unmeasurable(Exception):
    """A use that can be neither computed by a rule nor safely run again."""

    def __init__(self, cause: Cause, detail: str = "", where: str = "") -> None:
        self.reason = Reason(cause, detail, where)
        super().__init__(str(self.reason))


def operation_name(node_name: str) -> str:
    """The name of an autograd node's operation, such as `Addmm` for `AddmmBackward0`."""
    return re.sub(r"Backward\d*$", "", node_name.rpartition("::")[2])


def in_words(operation: str) -> str:
    """An operator's or an autograd node's name as a user would write it, such as `-` for `Sub`."""
    if not operation.isidentifier():
        return operation
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", operation).lower().strip("_")
    return f"`{_SIGNS.get(name, name.removeprefix('linalg_vector_'))}`"


def first_line(error: BaseException) -> str:
    """An error, for a message."""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}".rstrip(".")
