"""Every reduction of every form, against the gradients written out by einsum or by autograd."""

import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from lightning_pergrad.factors import Conv, ConvGeometry, Dense, Outer, RankOne, Scaled, Scattered, combine

sizes = st.integers(1, 5)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_reduces_like(factor, want):
    rows = want.flatten(1)
    vector = randn(rows.shape[1])
    assert_close(factor.dense(slice(None)), rows)
    assert_close(factor.sq_norms(), rows.square().sum(1))
    assert_close(factor.dots(vector), rows @ vector)
    assert_close(factor.total(), rows.sum(0))
    assert_close(factor.gram(), rows @ rows.T)


@given(
    sizes,
    sizes,
    sizes,
    sizes,
    st.lists(st.sampled_from(["outer", "scattered", "dense", "rank one", "scaled"]), min_size=1, max_size=4),
)
def test_sums_of_forms_include_their_cross_terms(size, positions, height, width, kinds):
    torch.manual_seed(0)
    factors, want = [], 0
    for kind in kinds:
        left, right, rows = (
            randn(size, positions, height),
            randn(size, positions, width),
            torch.randint(height, (size, positions)),
        )
        left = F.one_hot(rows, height).double() if kind == "scattered" else left
        grads = torch.einsum("btp,btd->bpd", left, right)
        if kind == "rank one":
            factors.append(RankOne(right[:, 0, 0], grads[0]))
            grads = right[:, :1, :1] * grads[0]
        else:
            forms = {"outer": Outer(left, right), "scaled": Scaled(Outer(left, right / 3), 3.0), "dense": Dense(grads)}
            factors.append(forms.get(kind) or Scattered(rows, right, height))
        want = want + grads
    assert_reduces_like(combine(factors), want)


@given(*[st.integers(1, 3)] * 3, *[st.integers(1, 2)] * 3, st.integers(0, 2), st.tuples(sizes, sizes))
def test_every_method_for_a_convolution(size, kernel, stride, dilation, groups, frames, padding, space):
    assume(min(space) + 2 * padding > dilation * (kernel - 1))
    torch.manual_seed(0)
    inputs, weight = randn(size, frames, 2 * groups, *space), randn(3 * groups, 2, kernel, kernel).requires_grad_()
    outputs = [F.conv2d(x, weight, None, stride, padding, dilation, groups) for x in inputs]
    grads = randn(size, *outputs[0].shape)
    want = torch.stack([torch.autograd.grad(out, weight, grad)[0] for out, grad in zip(outputs, grads, strict=True)])
    geometry = ConvGeometry(tuple(weight.shape), (stride,) * 2, (padding,) * 2, (dilation,) * 2, groups)
    factor = Conv(inputs.flatten(0, 1), grads.flatten(0, 1), geometry, size)
    assert_reduces_like(factor._patches(slice(None)), want)
    assert_reduces_like(factor, want)
    assert_close(factor.by_gram(1), want.flatten(1).square().sum(1))
    assert_close(factor.formed(torch.float64)[1], want.sum(0).flatten())
