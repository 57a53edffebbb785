import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_pergrad
from tests.test_layout import SOURCES, imported_modules

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_chat_model():
    """Saves one, and some conversations in its words."""
    from tests.integration.language import llama, tokenizer, words

    llama().save_pretrained("tiny"), tokenizer().save_pretrained("tiny")
    rows = [[("user", words(row, row + 1)), ("assistant", words(*range(row + 60, row + 68)))] for row in range(48)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in row]} for row in rows]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return "tiny"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page):
    """A page's blocks run in order, and its asserts are the expectations. The README's have a model and data given."""
    from lightning_pergrad.rules import RULES
    from tests.training import Task, loader

    names = {"__name__": "page"} | ({"model": Task(), "loader": loader()} if page.name == "README.md" else {})
    rules, text = dict(RULES), page.read_text()
    if CHAT_MODEL in text:
        text = text.replace(CHAT_MODEL, tiny_chat_model())
    try:
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(compile(block, str(page), "exec"), names)
    finally:
        RULES.clear()
        RULES.update(rules)
    assert names.keys() & set(lightning_pergrad.__all__)


def test_the_api_page_has_every_public_name():
    api = (ROOT / "docs/api.md").read_text()
    assert [name for name in lightning_pergrad.__all__ if f"`{name}" not in api] == []
    assert all(getattr(lightning_pergrad, name) for name in lightning_pergrad.__all__)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            file, _, anchor = link.partition("#")
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_a_plain_loop_does_not_import_lightning():
    code = "import sys; from lightning_pergrad import Monitor, capture; sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_source_names_no_third_party_model():
    source = "".join(path.read_text() for path in (ROOT / "lightning_pergrad").rglob("*.py"))
    assert not re.findall(r"Conv1D|GPT2|Llama|Bert|Lora", source)


def test_only_what_serves_the_transformers_trainer_imports_an_optional_library():
    importers = {
        (path.as_posix(), library)
        for path, tree in SOURCES.items()
        for module in imported_modules(tree)
        if (library := module.partition(".")[0]) in ("accelerate", "datasets", "peft", "timm", "transformers", "trl")
    }
    of_datasets = {(f"integration/{name}.py", "datasets") for name in ("libraries", "lineage")}
    assert importers == {("huggingface.py", "transformers"), *of_datasets}
