"""The Explain view in a browser."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_pergrad import PerGradCallback
from tests.dashboard.browser import downloaded
from tests.influence.test_explain import Module
from tests.influence.test_scores import data, explain, loader
from tests.training import trainer


def shown(tab, end):
    return tab(f".{end} .id")


def ids(table, by, sign):
    return [str(sample) for sample in table["sample"][sign * table[by] > 0]]


@pytest.mark.filterwarnings("error:pergrad. could not")
def test_each_query_stands_beside_its_samples_which_can_be_marked(tab, logs):
    module, train, callback = Module(), loader(data(30, 6)), PerGradCallback(explain=3)
    trainer([callback], logger=TensorBoardLogger(logs, "", "explained")).fit(module, train, loader(data(9, 6)))
    found = callback.explanation
    tab.visit("explained", view="explain")
    expect(tab(".queries .id")).to_have_text(list(map(str, found.queries["sample"])))
    tab(".queries .tile").nth(1).click()
    tab.button("Influence").click()
    hurting = ids(found.bottom(1, 12, "influence"), "influence", -1)
    expect(shown(tab, "bottom")).to_have_text(hurting)
    expect(shown(tab, "top")).to_have_text(ids(found.top(1, 12, "influence"), "influence", 1))
    shown(tab, "bottom").first.click()
    tab.page.keyboard.press("d")
    expect(tab(".detail h2")).to_have_text(f"Training sample {hurting[1]}")
    assert downloaded(tab, tab.button("Download marks"))[1] == [hurting[0], "drop", ""]
    tab.link("See it among the samples").click()
    expect(tab.button("Marked 1")).to_be_visible()

    explain(module, DataLoader(Subset(train.dataset, range(10, 30)), 5), data(2, 6), log_dir=logs / "explained")
    tab.show("Explain")
    expect(tab("[role=alert]")).to_contain_text("other samples under these ids")
    expect(tab.button("Drop")).to_have_count(0)


def test_the_words_that_count_are_shaded_in_a_folder_without_a_run(tab, logs):
    class Words:
        def decode(self, ids):
            return "".join(f"<i>{number}</i>" for number in ids)

    def loss(model, x):
        return F.cross_entropy(model(x[:, :-1]).mT, x[:, 1:])

    tokens = torch.arange(30).view(5, 6)
    options = {"loss": loss, "tokenizer": Words(), "log_dir": logs / "words"}
    explain(nn.Embedding(30, 30), loader([tokens]), [tokens[3:4, 2:4]], **options)
    tab.visit("words")
    expect(tab("nav button")).to_have_text(["Explain"])
    expect(tab(".detail h2")).to_have_text("Training sample 3")
    expect(tab(".detail .token[title^='part 1,']")).to_have_text(["<i>21</i>"])
