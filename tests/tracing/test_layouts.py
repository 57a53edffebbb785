"""Rows that are moved about, with sizes that would fool a guess from shapes."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.oracle import Net, assert_exact


def permuted(m, x):
    order = torch.randperm(4)
    return m.a(x[order])[order.argsort()]


def gathered(m, x):
    chosen = x[..., 0] > -0.3
    return torch.zeros_like(x).index_put((chosen,), m.a(x[chosen]))


def routed(m, x):
    rows = x.flatten(0, 1)
    weights, experts = m.a(rows)[:, :2].softmax(1).max(1)
    out = torch.zeros_like(rows)
    for number, expert in enumerate((m.a, m.b)):
        (index,) = torch.where(experts == number)
        out.index_add_(0, index, (expert(rows[index]) + m.b.bias) * weights[index, None])
    return out.view_as(x) + m.b(x)


def packed(m, x):
    sequences = pack_padded_sequence(x, [2, 4, 1, 3], batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(sequences._replace(data=m.a(sequences.data)), batch_first=True)[0]


def written_row_by_row(m, x):
    out = torch.empty(4, 4, 4)
    for index in (2, 0, 3, 1):
        out[index] = m.a(x[index])
    return out


LAYOUTS = {
    "time first": lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1),
    "examples last": lambda m, x: m.a(x.permute(1, 0, 2).contiguous().flatten(0, 1)).view(4, 4, 4).transpose(0, 1),
    "tokens folded": lambda m, x: m.a(x.reshape(16, 4)).view(4, 16),
    "two views concatenated": lambda m, x: torch.mul(*m.a(torch.cat([x, x.sin()])).chunk(2)),
    "repeated and interleaved": lambda m, x: m.a(x.repeat_interleave(3, 0)).view(4, -1),
    "flipped": lambda m, x: m.a(x.flip(0)).flip(0),
    "permuted": permuted,
    "gathered": gathered,
    "routed to experts": routed,
    "packed": packed,
    "written row by row": written_row_by_row,
    "a table as long as the batch": lambda m, x: x + m.a(torch.eye(4)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_are_traced_to_their_examples(name):
    assert_exact(Net(LAYOUTS[name], a=nn.Linear(4, 4), b=nn.Linear(4, 4)), (torch.randn(4, 4, 4),))


def test_examples_along_the_second_dimension():
    model = nn.TransformerEncoderLayer(4, 2, 4)
    assert_exact(model, (torch.randn(4, 4, 4),), lambda m, x: m(x).sin().sum((0, 2)), batch_dim=1)


def test_a_batch_that_is_a_slice_of_a_dataset():
    assert_exact(nn.Linear(4, 4), (torch.randn(20, 4, 4)[8:16:2],))


def test_noise_with_as_many_rows_as_the_batch_is_not_taken_for_examples_when_all_of_them_read_it():
    model = Net(lambda m, x: m.b(x) @ m.a(torch.randn(4, 4)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    assert list(assert_exact(model, (torch.randn(4, 4),), partly=True).uncovered) == ["a.weight", "a.bias"]


def test_rows_that_left_pytorch_are_not_guessed_at():
    model = Net(
        lambda m, x: m.a(torch.from_numpy(x.numpy()[::-1].copy())) + m.b(x), a=nn.Linear(4, 4), b=nn.Linear(4, 4)
    )
    assert list(assert_exact(model, (torch.randn(4, 4),), partly=True).param_norms)[-2:] == ["b.weight", "b.bias"]
