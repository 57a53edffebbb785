"""The Sources view in a browser."""

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad import PerGradCallback
from tests.batch.forms import Frozen
from tests.training import trainer


def test_sources_are_told_apart_as_text_and_lead_to_their_samples(tab, logs):
    names, source = ["<b>web</b>", 7, "7"], torch.tensor([0, 0, 1, 1, 2] * 400)
    targets = torch.randn(2000, 4) + torch.where(source == 2, -1.0, 1.0)[:, None]
    net = nn.Linear(1, 4, bias=False)
    nn.init.zeros_(net.weight)
    task = Frozen(net, lambda net, batch: (net(batch[0]) - batch[1]).square().mean())
    callback = PerGradCallback(group=[names[each] for each in source], strict=True)
    fitting = trainer([callback], logger=TensorBoardLogger(logs, "", "mixture"), log_every_n_steps=10)
    fitting.fit(task, DataLoader(TensorDataset(torch.ones(2000, 1), targets), 20, shuffle=True))

    tab.visit("mixture", view="sources")
    expect(tab("[role=status]")).to_contain_text("The source '7', with 20% of the examples, pulls against the rest")
    expect(tab("td.group")).to_have_text(["7", "7", "<b>web</b>"])
    expect(tab("tr.standout td").nth(1)).to_have_text("400")
    expect(tab(".patch").nth(1)).to_contain_text("−")
    expect(tab(".chart canvas").first).to_be_visible()
    tab("tr.standout").get_by_role("link").click()
    expect(tab(".samples tbody tr").first).to_be_visible()
    shown = tab(".samples tbody tr").evaluate_all("rows => rows.map(row => row.dataset.sample)")
    assert {source[int(sample)].item() for sample in shown} == {2}
