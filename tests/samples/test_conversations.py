import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_pergrad.samples.conversations import BRIEF, Exchange, Message, in_brief
from lightning_pergrad.samples.passages import ByPosition, Decoder, exchange_passage, passage

#: What comes first, how a turn is written, and the system prompt that is added to a conversation without one.
TEMPLATES = {
    "with a default system prompt": ("", "<start>{role}\n{content}<end>\n", "You are helpful."),
    "with headers": ("<bos>", "<head>{role}</head>\n\n{content}<eot>", None),
    "in plain words": ("", "### {role}: {content}\n\n", None),
}


class Characters:
    """A tokenizer with a token for each character."""

    pad_token_id = 0

    def __init__(self, first="", turn=None, system=None):
        self.first, self.turn, self.system = first, turn, system

    def decode(self, ids):
        return "".join(map(chr, ids))

    def apply_chat_template(self, messages, tokenize):
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        return self.first + "".join(self.turn.format(**message) for message in messages)

    def write(self, *contents, system=None):
        roles = ["user", "assistant"] * len(contents)
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
        return self.apply_chat_template([{"role": "system", "content": system}] * bool(system) + messages, False)


def ids(text):
    return list(map(ord, text))


def reading(tokenizer, texts=()):
    decoder = Decoder(tokenizer)
    for text in texts:
        decoder.opening.add(ids(text))
    return decoder


def shown(text, decoder, answer=0):
    labels = [token if at >= len(text) - answer else -1 for at, token in enumerate(ids(text))]
    seen = ByPosition(labels=labels, losses=[1.0] * len(text)) if answer else ByPosition()
    return passage(ids(text), [True] * len(text), seen, decoder, str)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_template_gives_way_to_roles(template):
    chat = Characters(*template)
    found = shown(chat.write("Hi", "Hello.", "Why?", ""), reading(chat))
    assert found.text == "user: Hi\nassistant: Hello.\nuser: Why?\nassistant: (empty)"
    assert found.brief == "Why? → (empty)"


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_system_prompt_is_shown_only_where_it_differs_from_the_others(template):
    chat = Characters(*template)
    rows = [chat.write(f"{number} + 1?", str(number + 1), system="Be brief. " * 70) for number in range(8)]
    decoder = reading(chat, [*rows, odd := chat.write("9 + 1?", "Arr", system="Talk like a pirate.")])
    assert shown(rows[2], decoder).text == "user: 2 + 1?\nassistant: 3"
    assert shown(odd, decoder).text == "system: Talk like a pirate.\nuser: 9 + 1?\nassistant: Arr"


def test_plain_text_loses_a_shared_instruction_but_never_its_answer():
    rows = [f"Say the same thing as ever: yes, of course, number {number}" for number in range(5)]
    answer = len(" yes, of course, number 0")
    found = shown(rows[3], reading(Characters(), rows), answer)
    assert found.text == "… ever: yes, of course, number 3"
    assert found.brief == "ever: → yes, of course, number 3"
    assert "".join(found.tokens["text"]) == " ever: yes, of course, number 3"


def test_rows_that_repeat_one_prompt_do_not_make_it_shared():
    assert shown("The same question", reading(Characters(), ["The same question!"] * 9)).text == "The same question"


def test_answers_are_whole_though_they_begin_alike():
    chat = Characters(*TEMPLATES["with headers"])
    chosen, rejected = chat.write("2 + 2?", "It is 4"), chat.write("2 + 2?", "It is 5")
    shared = chosen.index("4")
    pair = Exchange(ids(chosen[:shared]), {"chosen": ids(chosen[shared:]), "rejected": ids(rejected[shared:])})
    found = exchange_passage(pair, reading(chat))
    assert found.text == "user: 2 + 2?\nchosen: It is 4\nrejected: It is 5"
    assert found.brief == "2 + 2? → chosen: It is 4 → rejected: It is 5"


def test_only_the_ends_of_a_row_are_padding():
    assert Decoder(Characters()).unpadded([0, 5, 0, 6, 0, 0]) == [False, True, True, True, False, False]


@given(st.text("ab \n", max_size=300), st.text("cd", min_size=1, max_size=300))
def test_a_brief_is_one_short_line_with_the_start_of_the_answer(question, answer):
    brief = in_brief([Message("user", question), Message("assistant", answer)])
    assert len(brief) <= BRIEF
    assert "\n" not in brief
    assert f" → {answer[:30]}" in brief
