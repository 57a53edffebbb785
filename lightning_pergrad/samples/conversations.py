"""Showing text as a conversation: who says what, without the chat template and the opening that the rows share."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

#: The opening is learnt from this many rows, and from this many tokens of each.
_ROWS, _TOKENS = 64, 4096
#: A shorter opening is left in, and so is one that fewer other rows share.
_SHORTEST, _FEWEST = 8, 3
#: The characters of a turn that are kept where several texts are shown, and those of a preview in one line.
_TURN, BRIEF = 1500, 80
_CUT = "…"


class Message(NamedTuple):
    """The `role` is empty where nothing tells who speaks."""

    role: str
    text: str


class Exchange(NamedTuple):
    """An example that is several texts: a prompt, which may be empty, and by their names the texts that follow it."""

    prompt: list[int]
    #: One without a name reads on from the prompt.
    answers: Mapping[str, list[int]]
    caption: str = ""


class ChatTemplate:
    """The marks that a tokenizer's chat template puts between turns, learnt by having it write a conversation."""

    def __init__(self, tokenizer: Any) -> None:
        #: The role that follows each mark. Marks are without white space, which decoding may change.
        self._roles: dict[str, str] = {}
        for roles in ("system", "user", "assistant"), ("user", "assistant") * 2:
            with contextlib.suppress(Exception):  # There may be no template, or one that takes no system prompt.
                messages = [{"role": role, "content": "\ue000"} for role in roles]
                marks = "".join(tokenizer.apply_chat_template(messages, tokenize=False).split()).split("\ue000")
                self._roles |= dict(zip(marks, [*roles, ""], strict=True))
        self._roles.pop("", None)
        patterns = [
            r"\s*".join(map(re.escape, mark)) + ("" if self._roles[mark] else r"\s*$")
            for mark in sorted(self._roles, key=len, reverse=True)
        ]
        self._marks = re.compile("|".join(patterns) or "(?!)")

    def spans(self, text: str) -> list[tuple[str, int, int]]:
        """Each turn's role, start and end. A text without roles is one turn."""
        spans, role, start = [], "", 0
        for mark in self._marks.finditer(text):
            spans.append((role, start, mark.start()))
            role, start = self._roles["".join(mark[0].split())], mark.end()
        spans.append((role, start, len(text)))
        if not any(role for role, _, _ in spans):
            return [("", 0, len(text))]
        return [(role, start, end) for role, start, end in spans if role or text[start:end].strip()]

    def turns(self, text: str, hidden: int = 0) -> list[Message]:
        """Without the first `hidden` characters."""
        turns = []
        for role, start, end in self.spans(text):
            said = text[max(start, hidden) : end].strip(" " if not role else None)
            if not text[start:hidden].strip():
                turns.append(Message(role, said))
            elif said:
                turns.append(Message(role, f"{_CUT} {said}"))
        return turns


class SharedOpening:
    """The tokens with which most rows begin, such as a system prompt or an instruction."""

    def __init__(self) -> None:
        self._rows: set[tuple[int, ...]] = set()
        self._seen = 0

    @property
    def is_known(self) -> bool:
        """A dataset may repeat its prompts, but it is not searched for ever."""
        return len(self._rows) >= _ROWS or self._seen >= 8 * _ROWS

    def add(self, ids: Sequence[int]) -> None:
        self._rows.add(tuple(ids[:_TOKENS]))
        self._seen += 1

    def length(self, ids: Sequence[int], pieces: Sequence[str]) -> int:
        """How many tokens this row shares with three quarters of the others, back to the start of a line or a word."""
        row = tuple(ids[:_TOKENS])
        lengths = sorted(common_length(row, other) for other in self._rows - {row})
        shared = min(lengths[len(lengths) // 4], len(pieces) - 1) if len(lengths) >= _FEWEST else 0
        places = range(shared, max(shared - _SHORTEST, _SHORTEST - 1), -1)
        lines = [at for at in places if pieces[at - 1].endswith("\n")]
        words = [at for at in places if pieces[at].startswith(" ")]
        return next(iter([*lines, *words, *places]), 0)


def common_length(*rows: Sequence[int]) -> int:
    """The number of tokens with which all these rows begin."""
    shortest = min(map(len, rows))
    columns = np.array([row[:shortest] for row in rows])
    return int((columns == columns[0]).all(0).cumprod().sum())


def exchange_turns(
    template: ChatTemplate, prompt: Sequence[str], answers: Mapping[str, Sequence[str]], hidden: int
) -> list[Message]:
    """The turns of an `Exchange`, from the text of each of its tokens. The first `hidden` tokens are left out."""
    asked = "".join(prompt)
    role, start, _ = template.spans(asked)[-1]
    turns = template.turns(asked, len("".join(prompt[:hidden]))) if prompt else []
    if role == "assistant":  # The prompt ends by calling on it, or with words that begin all the answers.
        turns = turns[:-1] if turns and turns[-1].role == role else turns
    else:
        start = len(asked)
    for name, answer in answers.items():
        text = asked + "".join(answer)
        said = [text[max(begin, start) : end].strip() for _, begin, end in template.spans(text) if end >= start]
        turns.append(Message(name or role, "\n".join(filter(None, said))))
    if all(answers) and turns and not turns[0].role:
        turns[0] = turns[0]._replace(role="prompt")
    return [Message(role, _middle_cut(text, _TURN)) for role, text in turns]


def as_text(turns: Sequence[Message]) -> str:
    if not any(role for role, _ in turns):
        return " ".join(text for _, text in turns)
    return "\n".join(f"{role}: {text or '(empty)'}" if role else text for role, text in turns)


def in_brief(turns: Sequence[Message], answers: int = 1) -> str:
    """One line with the last question, and the start of each of the last `answers` turns."""
    turns = turns[-answers - 1 :]
    labels = [f"{role}: " if role not in ("", "prompt", "user", "assistant") else "" for role, _ in turns]
    texts = [label + (" ".join(text.split()) or "(empty)") for label, (_, text) in zip(labels, turns, strict=True)]
    width = BRIEF
    while sum(min(len(text), width) + 3 for text in texts) - 3 > BRIEF:
        width -= 1
    if len(texts) > answers:  # What is asked is as often at the end of a prompt as at its start.
        texts[0] = _middle_cut(texts[0], width)
    return " → ".join(text if len(text) <= width else text[: width - 1] + _CUT for text in texts)


def _middle_cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}{_CUT}{text[width // 2 + 1 - width :]}"
