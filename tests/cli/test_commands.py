import json

import pytest

from corelot import __version__

COMMANDS = "topology plan up run apply stop logs down status top agent advisor doctor".split()  # noqa: SIM905


def test_version(cli):
    assert cli("--version").out == f"corelot {__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_an_example_and_takes_json(cli, command):
    text = cli(command, "--help").out
    assert f"corelot {command}" in text.partition("For example:")[2]
    assert "--json" in text


def test_topology_draws_cores_as_columns(cli):
    lines = cli("topology", "sockets=2 cores=4 threads=2 llcs=4").out.splitlines()
    assert lines[0] == "16 CPUs, 8 cores, 2 sockets, 4 last-level caches, 2 NUMA nodes"
    assert [line.strip("│ ") for line in lines[2:5]] == ["node 0", "0  1 |  2  3", "8  9 | 10 11"]


def test_a_wide_socket_wraps_and_shows_every_cpu_once(cli):
    rows = [
        line for line in cli("topology", "cores=128 threads=2").out.splitlines()[3:] if "│" in line
    ]
    assert sorted(int(word) for row in rows for word in row.strip("│").split()) == list(range(256))


def test_a_saved_snapshot_reads_back(cli):
    live = cli("topology", "--save", "here.tar.gz", "--json").out
    assert json.loads(cli("topology", "here.tar.gz", "--json").out) == json.loads(live)


@pytest.mark.parametrize(("policy", "is_told"), [("none", True), ("static", False)])
def test_doctor_tells_where_kubevirt_starts_no_dedicated_vm(
    cli, tmp_path, monkeypatch, policy, is_told
):
    doctor = pytest.importorskip("corelot.host.linux.doctor")
    (state := tmp_path / "cpu_manager_state").write_text(json.dumps({"policyName": policy}))
    monkeypatch.setattr(doctor, "_KUBEVIRT", str(tmp_path))
    monkeypatch.setattr(doctor, "_CPU_MANAGER", str(state))
    assert ("dedicatedCpuPlacement" in cli("doctor").out) == is_told


def test_queries_start_no_agent(cli, tmp_path):
    assert json.loads(cli("status", "--json").out)["agent"]["pid"] is None
    assert "no agent is running" in cli("top").out
    assert "CPU pinning" in cli("doctor").out
    assert "nothing was running" in cli("down").err
    assert not (tmp_path / "home").exists()
