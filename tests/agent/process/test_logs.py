import errno
import json
import os
import random
import tempfile
import tracemalloc
from itertools import count
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, strategies as st

from corelot.agent.process import logs
from corelot.cli import log_reader
from corelot.cli.log_reader import LogReader
from corelot.host.linux.process.log_writer import LogWriter


@pytest.mark.parametrize(("bound", "value"), [("MOST_OLD_LOGS", 2), ("MOST_OLD_BYTES", 25)])
def test_only_the_oldest_logs_of_forgotten_instances_are_surplus(
    tmp_path, monkeypatch, bound, value
):
    monkeypatch.setattr(logs, bound, value)
    oldest_first = "notes", "a.log.0.log.1", "a.log.0.log", "b.0.log.1", "b.0.log", "c.0.log"
    for second, name in enumerate(oldest_first):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (second, second))
    assert logs.surplus(tmp_path, {"a.log.0"}) == [tmp_path / "b.0.log.1"]


def test_one_large_log_is_pruned_and_the_others_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MOST_OLD_BYTES", 100)
    for second, (name, size) in enumerate([("a.0.log", 7), ("big.0.log", 95), ("c.0.log", 7)]):
        (tmp_path / name).write_bytes(bytes(size))
        os.utime(tmp_path / name, (second, second))
    assert logs.surplus(tmp_path, ()) == [tmp_path / "big.0.log"]


@pytest.mark.parametrize("error", [None, errno.ENOSPC])
def test_a_log_that_its_writer_holds_open_keeps_its_newest_lines(tmp_path, monkeypatch, error):
    path, text = tmp_path / "a.0.log", b"".join(b"%d\n" % n for n in range(300_000))
    if error:
        monkeypatch.setattr(logs, "_copy", Mock(side_effect=OSError(error, "full")))
    with path.open("ab", buffering=0) as writer:
        writer.write(text)
        logs.rotate(path)
        writer.write(b"later\n")
    kept = b"".join(LogReader(path).past(None))
    assert (b"\n" + text + b"later\n").endswith(b"\n" + kept)
    assert len(kept) > (1_000_000 if error else len(text))


@given(st.lists(st.text("ab\n", max_size=30).map(str.encode), max_size=25), st.integers(0, 12))
def test_a_follower_misses_nothing_and_a_tail_is_exact_across_rotations(writes, lines):
    with tempfile.TemporaryDirectory() as folder, patch.object(log_reader, "_CHUNK", 7):
        path, followed = Path(folder, "a.0.log"), b""
        writer, follower = LogWriter(str(path), 64), LogReader(path)
        for data in writes:
            writer.write(data)
            followed += b"".join(follower.appended())
        assert followed == b"".join(writes)
        assert all(file.stat().st_size <= 64 for file in Path(folder).iterdir())
        kept = b"".join(LogReader(path).past(None))
        assert followed.endswith(kept)
        assert len(kept) >= min(len(followed), 64 - 30)
        tail = kept.splitlines(keepends=True)[-lines:] if lines else []
        assert b"".join(LogReader(path).past(lines)) == b"".join(tail)


@pytest.mark.parametrize("blocks", [1, 3, 50])
def test_on_a_full_disk_the_oldest_lines_make_way(tmp_path, monkeypatch, blocks):
    path, room, pwrite = tmp_path / "a.0.log", blocks * 512, os.pwrite

    def within_the_room(descriptor, data, offset):
        if offset >= room:
            raise OSError(errno.ENOSPC, "full")
        return pwrite(descriptor, data[: room - offset], offset)

    monkeypatch.setattr(os, "pwrite", within_the_room)
    writer, chance, numbers = LogWriter(str(path), 1 << 20), random.Random(0), count()
    for _ in range(300):
        batch = [next(numbers) for _ in range(chance.choice([1, 1, 20, 400]))]
        writer.write(b"".join(b"%d\n" % number for number in batch))
        kept = [int(line) for line in path.read_bytes().split()]
        assert kept == list(range(batch[-1] + 1 - len(kept), batch[-1] + 1))
    assert path.stat().st_size > room // 2


def test_output_waits_while_the_log_cannot_be_written(tmp_path):
    writer = LogWriter(str(tmp_path / "gone/logs/a.0.log"), 1 << 20)
    writer.write(b"kept\n")
    (tmp_path / "gone").mkdir()
    writer.write()
    assert (tmp_path / "gone/logs/a.0.log").read_bytes() == b"kept\n"


@pytest.mark.parametrize("flags", [["-n", "1"], ["-n", "1", "--json"]])
def test_the_last_line_of_a_large_log_takes_little_memory(cli, tmp_path, flags):
    (tmp_path / "home/logs").mkdir(parents=True)
    with (tmp_path / "home/logs/w.0.log").open("wb") as log:
        log.seek(300 << 20)
        log.write("\nthe énd\n".encode())
    cli("logs", "w", "-n", "0")  # For the imports.
    tracemalloc.start()
    printed, peak = cli("logs", "w", *flags).out, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (json.loads(printed)["logs"]["w.0"] if "--json" in flags else printed) == "the énd\n"
    assert peak < 5 << 20
