"""Telling what a description is, and refusing what is none."""

import gzip
import io
import sys

import pytest
from hypothesis import given, strategies as st

from corelot.formats.topology import load
from corelot.formats.topology.load import read_machine
from corelot.model.errors import InputError
from tests.formats.topology.made_up import (
    HWLOC,
    LSCPU,
    assert_consistent,
    read,
    refusal,
    sysfs,
    tar,
)


@pytest.mark.parametrize("name", ["wrong.xml", "cores=64"])
def test_a_file_counts_by_its_content_whatever_its_name(tmp_path, name):
    (tmp_path / name).write_text(LSCPU)
    assert str(read_machine(name, relative_to=tmp_path).cpus) == "0-3"


@pytest.mark.parametrize("content", [LSCPU.encode(), tar(sysfs(), compression="gz")], ids=len)
def test_a_dash_is_standard_input(tmp_path, monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read_machine("-") == read(tmp_path, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_from_windows_is_read(tmp_path, encoding):
    assert read(tmp_path, LSCPU.replace("\n", "\r\n").encode(encoding)) == read(tmp_path, LSCPU)


def test_text_may_be_compressed(tmp_path):
    assert read(tmp_path, gzip.compress(HWLOC.encode())) == read(tmp_path, HWLOC)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("gone.xml", "gone.xml: no such file or folder; give a sysfs folder"),
        ("zone=a/gone.xml", "no such file or folder"),
        ("a\0b", "no such file or folder"),
        ("x" * 300, "check the path"),
        (" ", "is empty"),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_a_description_that_names_nothing_is_refused(tmp_path, description, message):
    with pytest.raises(InputError, match=message):
        read_machine(description, relative_to=tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b" \r\n", "it is empty"),
        (bytes(range(255, 0, -1)), "it is in no format"),
        (b"Architecture: x86_64\nCPU(s): 2\n", "it is in no format"),
    ],
    ids=["empty", "blank", "binary", "lscpu without -p"],
)
def test_other_content_is_refused_with_the_formats(tmp_path, content, cause):
    found = refusal(tmp_path, content)
    assert found.startswith(f"machine: {cause}")
    assert "hwloc XML" in found


@pytest.mark.parametrize("limit", ["MAX_INPUT_BYTES", "MAX_TEXT_BYTES"])
def test_size_is_limited(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(load, limit, 64)
    assert "larger than 64;" in refusal(tmp_path, LSCPU)


@pytest.mark.parametrize("whole", [LSCPU.encode(), HWLOC.encode(), tar(sysfs())], ids=len)
@given(data=st.data())
def test_damage_gives_a_consistent_machine_or_a_message(tmp_path, whole, data):
    place = data.draw(st.sampled_from([at for at, byte in enumerate(whole) if byte]))
    junk = data.draw(st.binary(max_size=3) | st.text('0129f,-"<\n', max_size=3).map(str.encode))
    try:
        outcome = read(tmp_path, whole[:place] + junk + whole[place + max(len(junk), 1) :])
    except InputError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert outcome.startswith(str(tmp_path / "machine"))
    else:
        assert_consistent(outcome)
