import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench_specs.intervals import format_intervals, parse_intervals

PAIRS = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)).map(sorted), max_size=8)


def steps_of(pairs):
    return {step for first, last in pairs for step in range(first, last + 1)}


@given(PAIRS)
def test_both_spellings_give_the_same_steps_in_the_fewest_intervals(pairs):
    parsed = parse_intervals(",".join(f"{first}-{last}" for first, last in pairs))
    assert parsed == parse_intervals(json.dumps(pairs)) == parse_intervals(pairs)
    assert steps_of(parsed) == steps_of(pairs)
    assert len(parsed) == sum(step - 1 not in steps_of(pairs) for step in steps_of(pairs))
    assert parse_intervals(format_intervals(parsed)) == parsed


@given(st.text("0123456789-,[] .e", max_size=12))
def test_any_text_is_read_or_refused(text):
    try:
        parsed = parse_intervals(text)
    except ValueError:
        return
    assert all(1 <= first <= last for first, last in parsed)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5-3", "reversed"),
        ("[[5,3]]", "reversed"),
        ("0-2", "count from 1"),
        ("[[-1,2]]", "count from 1"),
        ("3-", "cannot read"),
        ("[[1,2,3]]", "cannot read"),
        ("[[1.5,2]]", "cannot read"),
        ("[true]", "cannot read"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_intervals(text)
