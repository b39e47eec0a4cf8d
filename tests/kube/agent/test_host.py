"""What the agent reads on a node, from folders that stand in for it."""

import pytest

from corelot.host.linux.cgroup.files import NO_QUOTA
from corelot.kube.agent import enforcer
from corelot.kube.agent.cache import NodeCache
from corelot.kube.agent.cgroups import PodCgroups, cgroup_path
from corelot.kube.agent.container_resources import Container, ContainerResources
from corelot.kube.agent.kubelet import conflicting_policy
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


def test_an_update_that_fails_in_silence_is_sent_again_and_then_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(enforcer, "_APPLIED_WITHIN_SECONDS", 0)
    files = {"cgroup.controllers": "", "c/cpuset.cpus": "0-15", "c/cpuset.mems": "0-1"}
    cgroup = write_folder(tmp_path / "sys/fs/cgroup", files) / "c"
    machine = Machine().bind(pod("p", container("app", 1)), {0: 1000})
    cache, wanted = NodeCache(), machine.state.resource_specs()
    cache.set_pod("p", machine.pods["p"])
    cache.add_container(Container("c", "app", "s", "p", "c", "", ContainerResources()))
    pods = enforcer.PodEnforcer(PodCgroups(tmp_path), cache)
    pods.follow(machine.state)
    problems = []
    for _ in range(3):
        assert list(pods.take_updates()) == ["c"]
        problems.append(pods.converge(wanted).problems.get("default/p"))
    cause = "the runtime does not update app: its cpuset.cpus is 0-15, and should be 1"
    assert problems == [None, None, cause]
    (cgroup / "cpuset.cpus").write_text(str(pods.take_updates()["c"].cpus))
    assert not pods.converge(wanted).problems
    assert not pods.take_updates()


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
