from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError

ids = st.frozensets(st.integers(0, 300))


@pytest.mark.parametrize(
    ("text", "canonical"),
    [("", ""), ("3,1,2\n", "1-3"), (" 0 - 3, 8 ", "0-3,8"), ("0 1 5", "0-1,5"), ("010", "10")],
)
def test_lists_are_read_as_people_write_them(text, canonical):
    assert str(CpuSet.parse(text)) == canonical


@pytest.mark.parametrize(
    ("text", "cause"),
    [("3-1", "backwards"), ("-1", "not an id"), ("a", "not an id"), ("0-9999", "too large")],
)
def test_bad_lists_are_refused_with_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        CpuSet.parse(text)


@given(ids, ids)
def test_behaves_as_a_set(a, b):
    x, y = CpuSet.of(a), CpuSet.of(b)
    assert (list(x & y), list(x | y), list(x - y)) == (sorted(a & b), sorted(a | b), sorted(a - b))
    assert (x <= y, x.isdisjoint(y), len(x), 7 in x) == (a <= b, a.isdisjoint(b), len(a), 7 in a)
    assert x.first == min(a, default=-1)
    assert CpuSet.parse(str(x)) == x


@given(st.text("0189-, \n\u0663x", max_size=8))
def test_any_text_is_refused_or_has_the_ids_that_it_names(text):
    with suppress(InputError):
        found = CpuSet.parse(text)
        ends = {int(end) for end in text.replace("-", " ").replace(",", " ").split()}
        assert ends <= set(found) <= set(range(min(ends, default=0), max(ends, default=0) + 1))
