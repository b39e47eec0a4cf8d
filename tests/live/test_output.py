"""No line of a workload's output is lost, whatever becomes of the agent or the shim."""

import os
import shutil
import signal
import sys

from corelot.host.launcher import MAX_LOG_BYTES
from tests.support.live import cpus_of, eventually, is_alive, parent_of, shell
from tests.support.needs import need

COUNTING = """
import os, sys
for n in range(150_000):
    os.write(1 + n % 2, b"%099d\\n" % n)
"""
ON_CUE = "for cue in a b c; do until [ -e $cue ]; do sleep 0.02; done; echo $cue; done; sleep 600"


def task(command, **keys):
    return {"name": "job", "type": "task", "command": command, **keys}


def test_no_line_is_lost_to_a_rotation(affinity):
    affinity.send(task([sys.executable, "-IS", "-c", COUNTING]))
    affinity.until("job.0", state="succeeded")
    assert list(map(int, affinity("logs", "job").stdout.split())) == list(range(150_000))
    assert (affinity.home / "logs/job.0.log.1").read_bytes().endswith(b"\n")


def test_opening_standard_error_by_name_erases_nothing_for_any_user(affinity):
    need(os.geteuid() == 0, "needs root to change user")
    script = shell("echo 1; echo 2 >/dev/stderr; echo 3 >/dev/stdout")
    affinity.send(task(["setpriv", "--reuid=65534", *script]))
    affinity.until("job.0", state="succeeded")
    assert affinity.log("job.0") == "1\n2\n3\n"


def test_a_flood_stays_within_its_limit_with_no_agent(affinity):
    flood = "until [ -e go ]; do sleep 0.02; done; head -c 35M /dev/zero; echo end"
    affinity.send(task(shell(flood)))
    affinity.kill_agent()
    (affinity.folder / "go").touch()
    eventually(lambda: affinity.log("job.0").endswith("end\n"))
    sizes = [path.stat().st_size for path in (affinity.home / "logs").iterdir()]
    assert (len(sizes), max(sizes)) == (2, MAX_LOG_BYTES)


def test_output_outlasts_a_deleted_log_and_a_killed_shim(either):
    pid = either.send({"name": "web", "command": shell(ON_CUE)})["placed"]["web.0"]["pid"]
    shutil.rmtree(either.home / "logs")
    (either.folder / "a").touch()
    eventually(lambda: either.log("web.0"), "a\n".__eq__)

    shim = parent_of(pid)
    [other] = set(either.pair) - {
        either.send({"name": "db", "qos": "dedicated", "cpu": "1"})["placed"]["db.0"]["cpus"]
    }
    assert set(cpus_of(shim)) & set(either.pair) <= {other}
    os.kill(shim, signal.SIGKILL)
    (either.folder / "b").touch()
    eventually(lambda: either.log("web.0"), "a\nb\n".__eq__)

    shim = parent_of(either.send({"name": "new"})["placed"]["new.0"]["pid"])
    assert is_alive(pid)
    os.kill(shim, signal.SIGSTOP)
    either.down()
    assert not is_alive(shim)
