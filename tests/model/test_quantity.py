from contextlib import suppress
from fractions import Fraction
from math import ceil

import pytest
from hypothesis import given, strategies as st

from corelot.model.errors import InputError
from corelot.model.quantity import format_bytes, format_millicores, parse_bytes, parse_millicores


@pytest.mark.parametrize(
    ("text", "millicores"),
    [("2", 2000), ("500m", 500), ("1.1", 1100), (".5", 500), ("0.0001", 1), ("1e1", 10000)],
)
def test_cpu(text, millicores):
    assert parse_millicores(text) == millicores


@pytest.mark.parametrize(
    ("text", "size"),
    [("8Gi", 8 << 30), ("1.5Ki", 1536), ("1G", 10**9), ("12e6", 12 * 10**6), ("1E", 10**18)],
)
def test_bytes(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (parse_bytes, "512m", "write 512Mi or 512M"),
        (parse_bytes, "8GB", r"write 8Gi \(powers of 1024\) or 8G"),
        (parse_bytes, "8x", "unknown unit"),
        (parse_bytes, "-1", "negative"),
        (parse_bytes, "9Ei", "too large"),
        (parse_millicores, "2Gi", "not an amount of CPU"),
        (parse_millicores, "1,5", "not a quantity"),
        (parse_millicores, "", "not a quantity"),
    ],
)
def test_mistakes_come_with_the_remedy(parse, text, advice):
    with pytest.raises(InputError, match=advice):
        parse(text)


def test_formatting():
    assert [format_millicores(m) for m in (0, 500, 10000, 1001)] == ["0", "0.5", "10", "1.001"]
    assert [format_bytes(b) for b in (0, 1536, 100 << 20)] == ["0", "1.5Ki", "100Mi"]


@given(st.text("0159.+-e ", max_size=6), st.sampled_from([("", 1), ("k", 1000), ("Mi", 1 << 20)]))
def test_any_number_is_refused_or_read_exactly(number, unit):
    with suppress(InputError):
        assert parse_bytes(number + unit[0]) == ceil(Fraction(number.replace(" ", "")) * unit[1])
