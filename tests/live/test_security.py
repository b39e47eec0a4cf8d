"""What a name, a variable, a workload's output or another user cannot do."""

import os
import pty
import socket
import subprocess
import urllib.request
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.live import corelot_as, eventually
from tests.support.needs import need

SECRET = "hunter2"


def on_a_terminal(corelot, *arguments):
    ours, theirs = pty.openpty()
    with corelot.start(*arguments, stdout=theirs, stderr=theirs), open(ours, "rb", 0) as terminal:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # That is how a terminal ends.
            while chunk := terminal.read(4096):
                shown += chunk
    return shown


def test_the_values_of_variables_are_only_in_the_state(affinity):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    env = {"TOKEN": SECRET}
    file = affinity.write(
        {"name": "web", "env": env},
        {"name": "flaky", "env": env, "command": ["false", "$(TOKEN)"]},
        {"name": "absent", "env": env, "type": "task", "command": ["/no/$(TOKEN)"]},
        {"name": "large", "env": env, "cpu": 10_000},
        agent={**affinity.settings, "metrics": port},
    )
    runs = [
        affinity("apply", file, status=1),
        affinity("run", "--env", f"TOKEN={SECRET}", "--", "/no/$(TOKEN)", status=127),
        affinity("plan", file, "--json", "--explain", "large", "--html", "plan.html", status=1),
        affinity("status", "--json"),
        affinity("doctor", file),
    ]
    assert "cannot run '/no/$(TOKEN)'" in runs[0].stdout
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as reply:
        metrics = reply.read().decode()
    assert list(text_string_to_metric_families(metrics))
    assert SECRET not in metrics + "".join(run.stdout + run.stderr for run in runs)
    files = (each for each in affinity.folder.rglob("*") if each.is_file())
    holders = {each.name.removesuffix("-wal") for each in files if b"hunter2" in each.read_bytes()}
    assert holders == {file.name, "state.db", "spare.db"}


def test_a_log_keeps_its_colours_on_a_terminal_and_cannot_drive_it(affinity):
    written = "\x1b[31mred\x1b[0m\t\x1b]0;title\x07\x1b[2J\rover\n"
    affinity.apply({"name": "web", "type": "task", "command": ["printf", "%s", written]})
    eventually(lambda: affinity("logs", "web", text=None).stdout, written.encode().__eq__)
    assert on_a_terminal(affinity, "logs", "web") == (
        b"\x1b[31mred\x1b[0m\t\\x1b]0;title\\x07\\x1b[2J\\rover\r\n"
    )


def test_another_user_can_read_nothing_even_in_a_home_that_is_open(affinity):
    need(os.geteuid() == 0, "needs root to change user")
    affinity.apply({"name": "web"})
    affinity.home.chmod(0o755)

    def can_read(path):
        return not subprocess.run(["test", "-r", path], user="nobody", extra_groups=[]).returncode

    assert can_read(affinity.home)
    assert [path for path in affinity.home.rglob("*") if can_read(path)] == []


@pytest.mark.parametrize("entry", ["state.db", "state.db-wal", "agent.log", "start.lock", "logs"])
@pytest.mark.parametrize("flaw", ["foreign", "group", "link"])
def test_a_home_in_which_another_user_has_a_hand_is_refused(cli, tmp_path, entry, flaw):
    need(os.geteuid() == 0, "needs root to give a file away")
    (tmp_path / "home").mkdir()
    planted, target = tmp_path / "home" / entry, tmp_path / "target"
    make = planted.mkdir if entry == "logs" else planted.touch
    if flaw == "link":
        planted.symlink_to(target)
    else:
        make(0o700)
        os.chown(planted, 65534, -1) if flaw == "foreign" else planted.chmod(0o770)
    refused = cli("apply", {"workloads": [{"name": "w", "command": ["true"]}]}, status=1)
    assert "set CORELOT_HOME to a folder of your own" in refused.err
    assert not target.exists()


def test_no_name_leads_out_of_the_home(two_cpus):
    with corelot_as() as corelot:
        (corelot.home / "logs").mkdir(0o700, parents=True)
        (corelot.home / "outside.0.log").write_text(SECRET)
        assert SECRET not in corelot("logs", "../outside", status=2).stdout
