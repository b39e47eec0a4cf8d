import gzip
import sys

import pytest

from corelot.formats.topology import load
from corelot.formats.topology.sysfs import archive
from tests.formats.topology.made_up import CPU, read, refusal, sysfs, tar, write_folder


@pytest.mark.parametrize(
    ("prefix", "compression"), [("", ""), ("./", "gz"), ("/", "bz2"), ("host-1/", "xz")]
)
def test_any_compression_and_wrapping_reads_like_the_folder(tmp_path, prefix, compression):
    from_folder = load.read_machine(str(write_folder(tmp_path / "root", sysfs())))
    assert read(tmp_path, tar(sysfs(), prefix=prefix, compression=compression)) == from_folder


def test_follows_relative_symlinks(tmp_path):
    policy = f"{CPU}/cpufreq/policy0"
    files = {f"{policy}/cpuinfo_min_freq": 800_000, f"{policy}/cpuinfo_max_freq": 900_000}
    links = {f"{CPU}/cpu0/cpufreq": "../cpufreq/policy0"}
    assert read(tmp_path, tar(sysfs() | files, symlinks=links)).mhz == (800, 900)


def test_follows_hard_links(tmp_path):
    content = tar(sysfs() | {"other": "3"}, hard_links={f"{CPU}/isolated": "other"})
    assert str(read(tmp_path, content).isolated) == "3"


@pytest.mark.parametrize("target", ["isolated", "nowhere", "../" * 5 + "other", "{outside}"])
def test_a_link_that_loops_dangles_or_leaves_is_a_missing_file(tmp_path, target):
    outside = write_folder(tmp_path, {"other": "3"}) / "other"
    links = {f"{CPU}/isolated": target.format(outside=outside)}
    assert not read(tmp_path, tar(sysfs() | {"other": "3"}, symlinks=links)).isolated


def test_files_padded_to_a_page_are_read(tmp_path):
    padded = {path: f"{text}\n".encode().ljust(4096, b"\0") for path, text in sysfs().items()}
    assert read(tmp_path, tar(padded)) == read(tmp_path, tar(sysfs()))


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_a_truncated_archive_is_refused(tmp_path, compression):
    whole = tar(sysfs(), compression=compression)
    # The sizes end within a header, within a file and between two members.
    for size in [len(whole) // 2, len(whole) - 1] if compression else [300, 514, 4096]:
        assert "cut short or damaged" in refusal(tmp_path, whole[:size])


def test_a_damaged_header_is_not_taken_for_the_end(tmp_path):
    whole = tar(sysfs())
    assert "cut short or damaged" in refusal(tmp_path, whole[:4096] + b"X" + whole[4097:])


def test_an_archive_of_something_else_is_refused(tmp_path):
    assert refusal(tmp_path, tar({"notes": "hello"})).startswith(f"machine: there is no {CPU}")


def test_decompression_stops_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "MAX_INPUT_BYTES", 8 << 20)
    four_gibibytes = gzip.compress(bytes(4 << 20)) * 1024
    assert "machine, decompressed: it is larger than 8Mi" in refusal(tmp_path, four_gibibytes)


@pytest.mark.parametrize("files", [dict.fromkeys("abcdefghijk", ""), {"a/" * 11 + "b": ""}])
def test_files_and_folders_are_limited(tmp_path, monkeypatch, files):
    monkeypatch.setattr(archive, "MAX_ENTRIES", 10)
    assert "more than 10 files and folders" in refusal(tmp_path, tar(files))


def test_a_compression_that_python_lacks_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    assert "no compression.zstd module; decompress" in refusal(tmp_path, b"\x28\xb5\x2f\xfd...")
