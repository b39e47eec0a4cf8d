import pytest

from corelot.agent.katalyst import pod_meters
from corelot.agent.katalyst.advisor_state import ReportedPod
from corelot.host.linux.cgroup.hierarchies import UNIFIED, Hierarchy
from corelot.host.linux.usage import meters

POD = ReportedPod(("app",), None)


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A folder that stands in for /sys/fs/cgroup."""
    found = {UNIFIED: Hierarchy(str(tmp_path), str(tmp_path))}
    for module in (pod_meters, meters):
        monkeypatch.setattr(module, "find_hierarchies", lambda: found)
    return tmp_path


@pytest.mark.parametrize(
    "path",
    [
        "kubepods/pod1a-2b",
        "kubepods/burstable/pod1a-2b",
        "kubepods.slice/kubepods-pod1a_2b.slice",
        "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod1a_2b.slice",
    ],
)
def test_a_pod_is_measured_once_the_kubelet_has_made_its_cgroup(mount, path):
    finder = pod_meters.PodMeters()
    assert finder.of({"1a-2b": POD}) == {}
    (mount / path).mkdir(parents=True)
    for second in (1, 2):
        (mount / path / "cpu.stat").write_text(f"usage_usec {second * 1_500_000}\n")
        usage = finder.of({"1a-2b": POD})["1a-2b"].read(second)
    assert usage.cpu == 1.5


def test_a_uid_is_no_path(mount):
    (mount / "kubepods/podx").mkdir(parents=True)
    assert pod_meters.PodMeters().of({"x/..": POD}) == {}
