import pytest
import torch

from tests.compiled.graphs import Backend, assert_inside
from tests.oracle import squares
from tests.rules.test_layers import CASES

#: These read an index's values, and so run eagerly.
EAGER = ["embedding bag"]
#: The compiler leaves recurrent layers and sparse gradients to eager code.
SKIPPED = ["gru", "lstm", "lstm, last states", "packed lstm", "plain rnn", "sparse embedding"]


@pytest.mark.parametrize("name", [name for name in CASES if name not in SKIPPED])
def test_each_kind_of_use_is_exact_inside_a_graph(name, large):
    (model, x), backend = CASES[name](), Backend()
    assert_inside(model, (x,), torch.compile(squares, backend=backend, fullgraph=True), inside=name not in EAGER)
    assert backend.runs == (name not in EAGER)
