"""What the agent reads on a node, from folders that stand in for it."""

import subprocess
import sys
from pathlib import Path

import pytest

from corelot.host.linux import pseudofs
from corelot.host.linux.cgroup.files import NO_QUOTA
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.container_resources import Container, ContainerResources
from corelot.kube.agent.kubelet import conflicting_policy, reserved_cpus
from corelot.kube.agent.linux import enforcer
from corelot.kube.agent.linux.cgroups import PodCgroups, cgroup_path
from corelot.kube.agent.options import NodeAgentOptions
from corelot.model.errors import CorelotError
from tests.formats.topology.made_up import write_folder
from tests.support.kube_node import Machine
from tests.support.machines import cpus
from tests.support.pods import container, pod

SLICE = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice"


@pytest.mark.parametrize(
    ("named", "path"),
    [
        ("/kubepods/burstable/pod1-2/abc", "kubepods/burstable/pod1-2/abc"),
        ("kubepods-burstable-pod1_2.slice", SLICE),
        (f"/{SLICE}", SLICE),
        ("kubepods-burstable-pod1_2.slice:cri-containerd:abc", f"{SLICE}/cri-containerd-abc.scope"),
        ("/kubepods/../../etc", ""),
    ],
)
def test_cgroup_paths_of_both_drivers(named, path):
    assert cgroup_path(named) == path


def test_cgroup_version_1(tmp_path):
    files = {
        "cpuset/kubepods/cpuset.effective_cpus": "0-5",
        "cpuset/kubepods/cpuset.effective_mems": "0",
        "cpuset/kubepods/p/cpuset.cpus": "2-3",
        "cpuset/kubepods/p/cpuset.mems": "0",
        "cpu/kubepods/p/cpu.cfs_quota_us": "-1",
        "cpu/kubepods/p/cpu.cfs_period_us": "50000",
    }
    write_folder(tmp_path / "sys/fs/cgroup", files)
    cgroups, wanted = PodCgroups(tmp_path), ContainerResources(cpus("2-3"), quota=NO_QUOTA)
    assert cgroups.usable() == (cpus("0-5"), cpus("0"))
    assert not cgroups.drift("kubepods/p", wanted)
    assert [cgroups.limit_pod("kubepods/p", each) for each in (0, 2000, 2000)] == [
        False,
        True,
        False,
    ]
    assert cgroups.drift("kubepods/p", wanted) == "its CPU quota is 100000, and should be -1"


def test_a_change_is_written_at_once_and_the_runtime_is_told_of_it_later(tmp_path, monkeypatch):
    monkeypatch.setattr(pseudofs, "write", lambda file, text: Path(file).write_text(text))
    files = {"cgroup.controllers": "", "c/cpuset.cpus": "0-15", "c/cpuset.mems": "0-1"}
    cpuset = write_folder(tmp_path / "sys/fs/cgroup", files) / "c/cpuset.cpus"
    machine = Machine().bind(pod("p", container("app", 1)), {0: 1000})
    cache, wanted = NodeCache({}), machine.state.resource_specs()
    cache.set_pod("p", machine.pods["p"])
    cache.add_container(Container("c", "app", "s", "p", "c", "", ContainerResources()))
    pods = enforcer.CgroupPodEnforcer(PodCgroups(tmp_path), cache)
    pods.follow(machine.state)
    for _ in range(2):
        assert cpuset.read_text() == "1"
        assert pods.take_updates() == {"c": ContainerResources(cpus("1"))}
        assert not pods.take_updates()
        cpuset.write_text("0-15")
        assert not pods.converge(wanted).problems


def test_the_kubelets_reserved_cpus_come_from_its_flags_and_files(tmp_path):
    options = NodeAgentOptions(node="n", kubeconfig=None, nri_socket=tmp_path, kubelet_dir=tmp_path)
    assert not reserved_cpus(options)
    files = {
        "config.yaml": "reservedSystemCPUs: 0",
        "own.yaml": "reservedSystemCPUs: 1",
        "more/a.conf": "reservedSystemCPUs: 2",
    }
    write_folder(tmp_path, files | {"pod-resources/other": ""})
    assert reserved_cpus(options) == cpus("0")
    listen = "from socket import *; s = socket(AF_UNIX); s.bind('k'); s.listen(); input('\\n')"
    flags = []
    for expected, more in enumerate(
        (
            [f"--config={tmp_path}/own.yaml"],
            ["--config-dir", f"{tmp_path}/more"],
            ["--reserved-cpus=3"],
        ),
        1,
    ):
        flags += more
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
        with subprocess.Popen([sys.executable, "-uc", listen, *flags], **pipes) as kubelet:
            kubelet.stdout.readline()
            (tmp_path / "k").rename(options.pod_resources_socket)
            assert reserved_cpus(options) == cpus(str(expected))
            kubelet.communicate(b"\n")


@pytest.mark.parametrize(
    ("cpu", "memory", "why"),
    [
        ("none", "None", ""),
        ("static", "None", "cpuManagerPolicy"),
        ("none", "Static", "memoryManagerPolicy"),
    ],
)
def test_the_kubelets_own_policies(tmp_path, cpu, memory, why):
    states = {"cpu": cpu, "memory": memory}
    write_folder(
        tmp_path, {f"{k}_manager_state": f'{{"policyName": "{v}"}}' for k, v in states.items()}
    )
    assert (conflicting_policy(tmp_path).split()[2:3] or [""]) == [why]


def test_a_kubelet_that_is_elsewhere(tmp_path):
    with pytest.raises(CorelotError, match="--kubelet-dir"):
        conflicting_policy(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--node-name", "a/b"], "--node-name: 'a/b' is no name"),
        (["--metrics", "nowhere"], "--metrics: write a port"),
        ([{"workloads": [{"name": "web", "command": ["true"]}]}], "takes its work as pods"),
    ],
)
def test_bad_input(cli, arguments, cause):
    absent = "--kubeconfig", "absent", "--nri-socket", "absent", "--kubelet-dir", "absent"
    assert cause in cli("kube", "agent", *absent, *arguments, status=2).err
