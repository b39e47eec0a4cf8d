"""What one command was started with never reaches the workloads of another."""

import os
import signal
import subprocess

import pytest

from tests.support.live import eventually, proc, shell

REPORT = (
    "echo nice=$(nice) io=$(ionice) umask=$(umask) cpu=$(ulimit -t) size=$(ulimit -f)"
    " files=$(ulimit -Hn) $(grep -h NoNewPrivs /proc/self/status) $(cat /proc/self/personality)"
    " oom=$(cat /proc/self/oom_score_adj) token=$TOKEN; exec sleep 600"
)
RESTRICT = (
    "umask 0; ulimit -n 200; ulimit -t 500; ulimit -S -f 100000; echo 500 >/proc/self/oom_score_adj"
)


@pytest.mark.parametrize("user", ["affinity", "nobody"])
def test_a_service_gets_nothing_of_the_command_that_started_the_agent(request, user):
    corelot = request.getfixturevalue(user)
    corelot.kill_agent()
    first = corelot.argv("apply", corelot.write({"name": "first"}))
    restricted = [
        *shell(f'{RESTRICT}; exec nice -n 19 ionice -c 3 setpriv --nnp setarch -R "$@"'),
        "-",
        *first,
    ]
    env = {**corelot.env, "TOKEN": "hunter2"}
    subprocess.run(restricted, env=env, check=True, capture_output=True)
    assert "hunter2" not in proc(corelot.status()["agent"]["pid"], "environ")

    status = corelot.apply({"name": "db", "command": shell(REPORT)})
    usual = subprocess.check_output(shell(f"umask 22; {REPORT.partition(';')[0]}"), text=True)
    assert "token=\n" in usual
    assert eventually(lambda: corelot.log("db.0")) == usual
    assert status["placed"]["first.0"]["restarts"] == 0


def test_a_program_is_found_in_the_path_of_the_command_that_applied_it(affinity):
    (tools := affinity.folder / "tools").mkdir()
    (tools / "server").write_text("#!/bin/sh\necho $LC_TIME; exec sleep 600\n")
    (tools / "server").chmod(0o755)
    file = affinity.write({"name": "web", "command": ["server"]})
    env = {**affinity.env, "PATH": f"{tools}:{os.environ['PATH']}", "LC_TIME": "POSIX"}
    affinity("apply", file, env=env)
    assert affinity.json("apply", file)["changes"] == {"web.0": "unchanged"}
    affinity("apply", affinity.write({"name": "web", "command": ["server", "2"]}), env=env)
    pid = affinity.instance("web.0")["pid"]
    eventually(lambda: affinity.log("web.0"), ("POSIX\n" * 2).__eq__)
    affinity.kill_agent()
    os.kill(pid, signal.SIGKILL)
    affinity.client.start_agent()
    eventually(lambda: affinity.log("web.0"), ("POSIX\n" * 3).__eq__)
