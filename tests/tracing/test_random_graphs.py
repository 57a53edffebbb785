"""Random small graphs in which every dimension is as long as the batch, held against the oracle."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracle import Net, assert_exact

N = 3


def along(dim, function):
    """Apply `function` with the examples moved to `dim`."""
    return lambda m, h, old: function(m, h.movedim(0, dim), old.movedim(0, dim)).movedim(dim, 0)


def shuffled(function):
    return lambda m, h, old: function(m, h[[2, 0, 1]], old[[2, 0, 1]])[[1, 2, 0]]


def folded(function):
    return lambda m, h, old: function(m, h.reshape(-1, N), old.reshape(-1, N)).reshape(N, N, N)


def doubled(function):
    return lambda m, h, old: torch.add(*function(m, torch.cat([h, old]), torch.cat([old, h])).chunk(2))


def written(m, h, old):
    h = h.clone()
    h[..., 1:] += old[..., :1] * m.v[1:]
    return h


def learned_row(m, h, old):
    return torch.cat([m.v.expand(N, 1, N), h[:, 1:]], 1)


ON_ROWS = [
    lambda m, h, old: F.linear(h, m.w, m.v),
    lambda m, h, old: h @ m.w,
    lambda m, h, old: h @ (m.w.T * m.s) + old,
    lambda m, h, old: h @ m.k[1],
    lambda m, h, old: h * m.v + old * m.s,
    lambda m, h, old: (h + m.w[0]).relu_(),
    lambda m, h, old: F.layer_norm(h, (N,), m.v, m.w[:, 1], 0.1),
    lambda m, h, old: torch.where(h > 0, h, m.v.exp()),
    lambda m, h, old: F.dropout(h, 0.2) * old.sigmoid(),
    lambda m, h, old: h + F.embedding(old.argmax(-1), m.w),
    written,
]
ON_EXAMPLES = [
    lambda m, h, old: h + m.w,
    lambda m, h, old: h * m.v[:, None],
    lambda m, h, old: m.w @ h,
    lambda m, h, old: h.mT,
    lambda m, h, old: (h @ old.mT).softmax(-1) @ h,
    lambda m, h, old: F.conv1d(h, m.k, m.v, padding=1),
    lambda m, h, old: F.conv_transpose1d(h, m.k, padding=1),
    lambda m, h, old: F.group_norm(h, 1, m.v, m.v, 0.1),
    lambda m, h, old: torch.einsum("bti,tio->bto", h, m.k),
    learned_row,
    lambda m, h, old: h + F.linear(m.w, m.w, m.v).tanh(),
    lambda m, h, old: h + (old.mean(1) @ m.w)[:, None],
]
WRAPPERS = [lambda function: along(1, function), shuffled, folded, doubled]


@st.composite
def on_rows(draw):
    function = draw(st.sampled_from(ON_ROWS))
    wrappers = draw(st.lists(st.sampled_from(WRAPPERS[:2]), max_size=2))
    for wrapper in [*draw(st.lists(st.sampled_from(WRAPPERS[2:]), max_size=1)), *wrappers]:
        function = wrapper(function)
    return function


@settings(max_examples=200)
@given(st.lists(st.tuples(on_rows() | st.sampled_from(ON_EXAMPLES), st.integers(0, 5)), min_size=1, max_size=5))
def test_a_random_graph_is_exact(program):
    def forward(m, x):
        values = [x * m.s]
        for function, earlier in program:
            values.append(function(m, values[-1], values[earlier % len(values)]).tanh())
        return values[-1]

    torch.manual_seed(0)
    model = Net(forward, w=torch.randn(N, N), v=torch.randn(N), s=torch.randn(()), k=torch.randn(N, N, N)).double()
    # Rows that no example has touched yet find their owner by who reads them, which an index across examples hides.
    partly = any(function is learned_row for function, _ in program)
    assert not assert_exact(model, (torch.randn(N, N, N).double(),), slow=None, partly=partly, rtol=1e-7).coupled
