import subprocess
import sys
import time

import pytest

from corelot.host.linux import pseudofs
from corelot.host.linux.usage import meters, run_queue
from corelot.host.linux.usage.free_resources import FreeMemory
from corelot.model.quantity import MIB
from tests.support.needs import need

BURN = "import time\nwhile time.process_time() < 0.3: pass"


@pytest.fixture(autouse=True)
def _linux():
    need(sys.platform == "linux", "needs Linux")


def test_a_tree_is_charged_for_children_that_came_and_went():
    script = 'read _; "$0" -c "$1"; echo; read _'
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["sh", "-c", script, sys.executable, BURN], **options) as shell:
        meter = meters.tree_meter(lambda: [shell.pid])
        assert meter.read(1.0) is None
        shell.stdin.write(b"\n")
        shell.stdout.readline()
        assert 0.25 <= meter.read(2.0).cpu < 0.6
        time.sleep(0.05)
        assert meter.read(3.0).cpu < 0.01
        assert meter.read(30.0) is None, "a mean over so long is stale"
    assert meter.read(31.0) is None


@pytest.fixture
def cgroup(tmp_path):
    def write(usage, throttled=0, stalled=0):
        (tmp_path / "cpu.stat").write_text(f"usage_usec {usage}\nthrottled_usec {throttled}\n")
        (tmp_path / "cpu.pressure").write_text(f"some avg10=0.00 total={stalled}\nfull total=0\n")

    (tmp_path / "memory.stat").write_text("anon 4096\nfile 999424\nshmem 8192\n")
    (tmp_path / "cgroup.threads").write_text("1\n" * (run_queue.THREADS_PER_READING + 1))
    write(0)
    meter = meters.cgroup_meter({"": str(tmp_path)})
    meter.read(1.0)
    return meter, write


def test_very_many_threads_are_judged_by_pressure(cgroup):
    meter, write = cgroup
    write(8_000_000, stalled=500_000)
    usage = meter.read(3.0)
    assert (usage.cpu, usage.wait, usage.memory) == (4, 1, 12288)


def test_waiting_behind_a_quota_is_no_wait(cgroup):
    meter, write = cgroup
    write(100_000, throttled=900_000, stalled=900_000)
    usage = meter.read(2.0)
    assert (usage.wait, usage.throttled) == (0, 0.9)


def test_threads_take_turns_and_each_keeps_its_last_rate(monkeypatch):
    clock, read = [0], []
    monkeypatch.setattr(
        pseudofs, "read_or_empty", lambda p: read.append(p) or f"0 {clock[0] * 10**7} 0"
    )
    threads, reader = range(3 * run_queue.THREADS_PER_READING), run_queue.ThreadWaits()
    for clock[0] in range(1, 7):
        total = reader.read(threads, clock[0] - 1, clock[0])
    assert total == pytest.approx(len(threads) * 0.01)
    assert len(read) == 6 * run_queue.THREADS_PER_READING


def test_a_limit_above_counts_and_its_cache_is_available(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "memory.max").write_text("max")
    (tmp_path / "memory.max").write_text(str(100 * MIB))
    (tmp_path / "memory.current").write_text(str(99 * MIB))
    (tmp_path / "memory.stat").write_text(f"active_file {MIB}\ninactive_file {MIB}\n")
    assert FreeMemory(str(tmp_path / "root")).read() == (3 * MIB, 100 * MIB)
