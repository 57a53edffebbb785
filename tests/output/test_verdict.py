import json
import subprocess
import sys
from math import inf, nan
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_pergrad.base.reasons import Cause
from lightning_pergrad.output.verdict import verdict


def line(noise, batch=64, **fields):
    return {"step": 99, "noise": noise, "batch_size": batch, "usual_batch": batch, "accumulation": 1} | fields


def old_line(step, norm=1.0, variance=1.0, batch=64):
    fields = {"quantiles": [norm] * 6, "variance": variance, "noise": [300, 250, 370], "coverage": 1.0}
    return {"step": step, "batch_size": batch} | fields


@pytest.mark.parametrize(
    ("noise", "headline"),
    [
        ((75, 66, 90), "Mostly noise"),
        ((nan, 66, inf), "Mostly noise"),
        ((20, 0, 60), "Mostly signal"),
        ((60, 40, 100), "As much noise as signal"),
        ((60, 10, 900), "Too early to tell"),
        ((nan, 0, inf), "Too early to tell"),
        ((nan, nan, nan), "Too early to tell"),
    ],
)
def test_the_interval_is_set_against_the_batch(noise, headline):
    found = verdict([line(noise)])
    assert found.headline == headline
    assert "at least 0" not in found.detail
    assert (found.advice is None) == (found.kind == "unknown")


def test_advice_gives_a_batch_and_its_trade():
    # From 64 to 256 at a scale of 320, the steps go from 1 + 5 to 1 + 1.25.
    found = verdict([line((320, 300, 340), accumulation=2, tokens=100)])
    assert "a batch of 256 (or accumulate_grad_batches=8)" in found.advice
    assert "0.38 times the steps and 1.5 times the compute" in found.advice
    assert "32,000 against 6,400" in found.detail
    assert "Try accumulate_grad_batches=4," in verdict([line((320, 300, 340), coupled=True)]).advice
    assert "Try a batch of 16, and" in verdict([line((3, 2, 4))]).advice


@given(st.lists(st.floats(0, 1e12), min_size=3, max_size=3), st.integers(1, 10**6), st.booleans())
def test_any_interval_has_a_verdict_that_is_plain_data(ends, batch, resolved):
    lower, scale, upper = sorted(ends)
    found = verdict([line((scale, lower, upper) if resolved else (nan, lower, inf), batch)])
    text = json.dumps(found.stored(), allow_nan=False)
    assert "nan" not in text
    assert (found.kind == "noise") == (lower > batch)


def test_version_1_histories_have_a_verdict():
    lines = [old_line(9), old_line(19, variance=nan), old_line(29, nan, nan)]
    assert verdict(lines[:1]).headline == "Mostly noise"
    for count in (2, 3):
        assert verdict(lines[:count], [(3, nan), (5, 90.0), (13, nan)]).headline == "Not finite since step 13"
    assert verdict([*lines, old_line(39)], [(13, nan)]).headline == "Mostly noise"
    assert verdict([old_line(9, variance=nan, batch=1)]).headline == "No noise scale: a batch of one"
    assert verdict(lines[:1], status={"coupled": [Cause.MIXED.value.format("batch norm")]}).kind == "withheld"
    assert verdict(lines[:1], status={"coupled": [Cause.TOKEN_MEAN.value]}).kind == "noise"

    (path,) = (Path(__file__).parents[1] / "fixtures/v1/pergrad").glob("history-*")
    stored = [each for each in map(json.loads, path.read_text().split()) if "step" in each]
    assert verdict(stored[:3]).headline == "Mostly signal"


def test_it_needs_no_torch():
    code = "import sys, lightning_pergrad.output.verdict; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0


def test_a_lower_bound_alone_never_advises_against_a_larger_batch():
    assert "not known yet" in verdict([line((nan, 70, inf))]).advice
