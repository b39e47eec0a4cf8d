"""The whole scheduler against a stand-in API server. The lab tests use the real one."""

import asyncio

import pytest

from corelot.kube.client.api import ApiError
from corelot.kube.scheduler.scheduler import Scheduler, SchedulerOptions
from tests.lab.kube_cluster import (
    bound_to_numa,
    node,
    node_of,
    numa_assignment_of,
    pod,
    refusal_of,
    topology,
)
from tests.support.api_server import ApiServer
from tests.support.clock import SkippingLoop


class Cluster(ApiServer):
    """Time passes only in `wait`."""

    def __init__(self, runner):
        super().__init__()
        self._runner, self.leads, self._task = runner, True, None

    def wait(self, **options):
        if not self._task:
            self.scheduler = Scheduler(self, SchedulerOptions(**options), "me", lambda: self.leads)
            self._task = self._runner.get_loop().create_task(self.scheduler.run())
        self._runner.run(asyncio.sleep(10))
        assert not self._task.done(), self._task.result()

    def outcomes(self, *names):
        self.wait()
        return [node_of(self.pod(name)) or refusal_of(self.pod(name)) for name in names]


@pytest.fixture
def cluster():
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        yield Cluster(runner)


def test_a_pod_is_told_why_it_waits_and_is_bound_when_room_appears(cluster):
    cluster.put(node("a", 4), pod("theirs", 3, scheduler="other", nodeName="a"), pod("web", 2))
    assert cluster.outcomes("web")[0].startswith("cpu: needs 2 CPUs in a shared pool; 1 left")
    cluster.delete_pod("theirs")
    assert cluster.outcomes("web") == ["a"]
    assert cluster.events == [("web", "FailedScheduling"), ("web", "Scheduled")]


def test_pods_of_other_schedulers_and_gated_ones_are_left_alone(cluster):
    gated = pod("gated", schedulingGates=[{"name": "wait"}])
    cluster.put(node("a"), pod("foreign", scheduler="other"), gated)
    assert cluster.outcomes("foreign", "gated") == [None, None]
    cluster.put(pod("gated"))
    assert cluster.outcomes("foreign", "gated") == [None, "a"]


def test_no_node_is_given_more_than_it_has(cluster):
    names = [f"p{number}" for number in range(10)]
    cluster.put(node("a", 4), node("b", 4), *map(pod, names))
    found = cluster.outcomes(*names)
    assert (found.count("a"), found.count("b"), cluster.scheduler.waiting) == (4, 4, 2)


def test_a_pod_to_pin_waits_for_an_agent_and_gets_a_numa_node_with_room(cluster):
    cluster.put(node("a", 8), bound_to_numa("one", 3), bound_to_numa("two", 3))
    assert cluster.outcomes("one")[0].startswith("agent: ")
    cluster.put(topology("a", 4, 4))
    assert cluster.outcomes("one", "two") == ["a", "a"]
    assert sorted(
        numa for name in ("one", "two") for numa in numa_assignment_of(cluster.pod(name))
    ) == [
        "0",
        "1",
    ]


def test_the_node_selector_keeps_pods_off_other_nodes(cluster):
    cluster.put(node("large", 64), node("ours", 2, {"pool": "x"}), pod("web"))
    cluster.wait(node_selector={"pool": "x"})
    assert cluster.outcomes("web") == ["ours"]


@pytest.mark.parametrize("error", [ApiError("denied", 403), ApiError("no answer")])
def test_a_bind_that_fails_is_tried_again(cluster, error):
    cluster.bind_errors = [error, error]
    cluster.put(node("a"), pod("web"))
    assert (cluster.outcomes("web"), cluster.binds) == (["a"], 3)


def test_nothing_is_bound_without_the_lease(cluster):
    cluster.leads = False
    cluster.put(node("a"), pod("web"))
    assert (cluster.outcomes("web"), cluster.binds) == ([None], 0)
    cluster.leads = True
    assert cluster.outcomes("web") == ["a"]


def test_a_pod_whose_requests_cannot_be_read_fills_its_node(cluster):
    odd = pod("odd", "many", scheduler="other", nodeName="large")
    cluster.put(node("large", 64), node("small", 2), odd, pod("one", 2), pod("two", 2))
    first, second = sorted(cluster.outcomes("one", "two"), reverse=True)
    assert (first, second[:5]) == ("small", "cpu: ")


@pytest.mark.parametrize("key", ["corelot/priority", "corelot/limits", "corelot/nmua"])
def test_an_annotation_that_it_cannot_follow_keeps_the_pod_waiting(cluster, key):
    cluster.put(node("a"), pod("web", annotations={key: "9"}))
    [why] = cluster.outcomes("web")
    assert why.startswith("unsupported: ")
    assert key in why


def test_metrics_count_binds_and_waiting_pods(cluster):
    cluster.put(node("a", 2), pod("fits", 1), pod("vast", 9))
    cluster.wait()
    values = {each.name: each.value for each in cluster.scheduler.metrics()}
    assert values["scheduler_binds_total"] == {"bound": 1, "failed": 0}
    assert values["scheduler_waiting"] == 1


def test_a_bound_pod_keeps_what_its_valid_annotations_gave_it(cluster):
    whole = pod("whole", 2, guaranteed=True, annotations={"corelot/numa": "exclusive"})
    cluster.put(node("a", 8), topology("a", 8), whole)
    assert cluster.outcomes("whole") == ["a"]
    cluster.pod("whole")["metadata"]["annotations"]["corelot/limits"] = "{cpu: 1}"
    cluster.put(cluster.pod("whole"), pod("web", 2))
    assert cluster.outcomes("web")[0].startswith("cpu: ")
