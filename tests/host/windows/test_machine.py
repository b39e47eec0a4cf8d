"""The live machine and the checks at the door, against the stand-in for kernel32."""

from types import SimpleNamespace

import pytest

from corelot.agent.home import Home
from corelot.formats.config.settings import read_settings
from corelot.formats.config.workloads import read_workload
from corelot.formats.text.fields import FieldError
from corelot.formats.topology.load import read_machine
from corelot.host.windows import cli_platform, pipe_client, platform, security
from corelot.model.errors import CorelotError
from corelot.model.node import AgentSettings
from corelot.model.quantity import GIB
from tests.support.kernel32_jobs import FakeJob
from tests.support.windows_machines import LAYOUTS, laid_out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_snapshot_reads_back_as_the_live_machine(windows, tmp_path):
    platform.save_live(tmp_path / "m.tar.gz", None)
    live = platform.read_live()
    assert read_machine(str(tmp_path / "m.tar.gz")) == live
    assert {node.id: node.cpus for node in live.numa} == windows.layout.nodes
    assert live.total_memory == 64 * GIB
    assert platform.unused_seconds() == {cpu: cpu for cpu in windows.layout.cpus}


@pytest.mark.parametrize("layout", ["2 x 35"])
def test_the_topology_is_read_again_only_when_the_machine_is_resized(windows):
    def look():
        return machine.topology(*machine.permitted())

    machine = platform.live_machine()
    first = look()
    windows.free[0] -= GIB
    windows.calls.clear()
    assert look() is first
    assert "GetLogicalProcessorInformationEx" not in windows.calls
    windows.layout = LAYOUTS["2 x 48"]
    assert str(look().cpus) == "0-47,64-111"
    windows.memory *= 2
    assert look().total_memory == 128 * GIB


def test_a_job_around_the_agent_bounds_its_cpus(windows):
    windows.around = FakeJob(windows, None)
    windows.around.masks = {1: 0b1100}
    assert str(platform.permitted()[0]) == "66-67"


def test_doctor_names_what_is_missing(windows):
    def findings():
        return {
            each.name: each for each in platform.diagnose(platform.read_live(), AgentSettings())
        }

    assert all(each.ok for each in findings().values())
    assert "node 1 has 20Gi free" in findings()["NUMA memory"].found
    windows.refused, windows.privileged = {15}, False
    assert [name for name, each in findings().items() if not each.ok] == [
        "CPU limits",
        "idle priority",
    ]


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "aux"},
        {"name": "Com1.reader"},
        {"user": "root"},
        {"unit": "a.service"},
        {"near": "eth0"},
        {"memory_policy": "interleave"},
        {"isolated": True, "qos": "dedicated", "cpu": "1"},
        {"rlimits": {"nofile": "5"}},
        {"hugepages": {"2Mi": "2Mi"}},
        {"stop_signal": "HUP"},
        {"power": "performance", "qos": "dedicated", "cpu": "1"},
        {"type": "vm", "command": ["qemu-system-x86_64"]},
    ],
)
def test_a_key_that_needs_linux_is_refused_unless_the_workload_is_for_linux(keys):
    with pytest.raises(FieldError) as refusal:
        cli_platform.check_workload(read_workload({"name": "a", **keys}))
    assert refusal.value.path == (next(iter(keys)),)
    cli_platform.check_workload(read_workload({"name": "a", "os": "linux", **keys}))


@pytest.mark.parametrize(
    "keys",
    [
        {"cgroup_root": "/a"},
        {"isolate_host": True},
        {"observe": True},
        {"power": {"share": "performance"}},
    ],
)
def test_a_setting_that_needs_linux_is_refused(keys):
    with pytest.raises(FieldError, match="Linux") as refusal:
        platform.check_settings(read_settings(keys))
    assert refusal.value.path == tuple(keys)


@pytest.mark.parametrize(
    ("kind", "rights", "authority", "user", "is_open"),
    [
        (0, 0x1301BF, 5, 11, True),  # What all users have of a new folder in C:\.
        (0, 0x1200A9, 1, 0, False),  # Everyone may read.
        (1, 0x1F01FF, 1, 0, False),  # Everyone is denied.
        (0, 0x1F01FF, 5, 18, False),
    ],
)
def test_a_home_is_open_if_a_crowd_may_write_it(kind, rights, authority, user, is_open):
    def sid(authority, user):
        return laid_out(12, (0, 1, 1), (1, 1, 1), (7, 1, authority), (8, 4, user))

    head = laid_out(20, (0, 1, 1), (4, 4, 20), (16, 4, 32)) + sid(5, 19)
    entry = laid_out(8, (0, 1, kind), (2, 2, 20), (4, 4, rights)) + sid(authority, user)
    descriptor = head + laid_out(8, (0, 1, 2), (2, 2, 28), (4, 2, 1)) + entry
    assert security.ownership(descriptor) == ("S-1-5-19", is_open)


def test_a_home_that_is_redirected_as_it_is_made_has_one_pipe(tmp_path):
    of_command = Home(tmp_path / "home")
    (tmp_path / "elsewhere").mkdir()
    of_command.path.symlink_to(tmp_path / "elsewhere")
    assert pipe_client.pipe_name(of_command.socket) == pipe_client.pipe_name(
        Home(of_command.path).socket
    )


def test_a_caller_that_the_agent_may_not_see_is_told_what_to_do(windows):
    client = windows.new_process()
    pipe = SimpleNamespace(fileno=lambda: windows.pipe_to(client))
    transport = SimpleNamespace(get_extra_info={"pipe": pipe}.get)
    assert platform.caller(transport) == (client.pid, True)
    client.elevated = True
    with pytest.raises(CorelotError, match="run it without elevation"):
        platform.caller(transport)
