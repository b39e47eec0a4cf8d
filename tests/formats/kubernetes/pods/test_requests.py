import pytest

from corelot.model.quantity import GIB, MIB
from corelot.model.workload import Qos
from tests.formats.kubernetes.made_up import (
    container,
    guaranteed,
    pod,
    read,
    refusal,
    sidecar,
    workload,
)

MIXED = {
    "initContainers": [sidecar(1), container(4), sidecar("500m")],
    "containers": [container(2)],
    "overhead": {"cpu": "250m"},
}


@pytest.mark.parametrize(
    ("spec", "millicores"),
    [
        (MIXED, 5250),
        (MIXED | {"resources": {"requests": {"cpu": 6}}}, 6250),
        ({"initContainers": [container(1)], "containers": [container(2)]}, 2000),
        ({"initContainers": [container(4)], "containers": [container(2)]}, 4000),
        ({"initContainers": [container(2), sidecar(1)], "containers": [container(2)]}, 3000),
        ({"containers": [container(2), container(2)]}, 4000),
        ({"containers": [container(limits={"cpu": 3})]}, 3000),
        ({"containers": [container("0", limits={"cpu": 3})]}, 0),
        ({"containers": [container("0.1m")]}, 1),
        ({"containers": [container("1k")]}, 1_000_000),
        ({"resources": {"limits": {"cpu": 3}}}, 3000),
        ({"resources": {"limits": {"cpu": 3}}, "containers": [container(1)]}, 1000),
    ],
)
def test_effective_cpu(spec, millicores):
    assert workload(**spec).request.millicores == millicores


def test_each_resource_peaks_on_its_own():
    request = workload(
        initContainers=[container(requests={"cpu": 1, "memory": "8Gi"})],
        containers=[container(requests={"cpu": 2, "memory": "1Gi"})],
    ).request
    assert (request.millicores, request.memory) == (2000, 8 * GIB)


def test_pod_level_resources_replace_only_what_they_name():
    request = workload(
        resources={"requests": {"memory": "2Gi", "ephemeral-storage": "9Gi"}},
        containers=[container(requests={"cpu": 1, "memory": "1Gi", "ephemeral-storage": "1Gi"})],
    ).request
    assert (request.millicores, request.memory, request.disk) == (1000, 2 * GIB, GIB)


def test_huge_pages_and_extended_resources():
    limits = {"hugepages-2048Ki": "1Gi", "hugepages-1Gi": 0, "example.com/queue": "2k"}
    request = workload(containers=[container(limits=limits)]).request
    assert request.hugepages == ((2 * MIB, GIB),)
    assert request.resources == (("example.com/queue", 2000),)


@pytest.mark.parametrize(
    ("spec", "in_effect", "allocated", "reason", "millicores"),
    [
        (4, 1, 2, "Deferred", 4000),
        (1, 3, 2, "Deferred", 3000),
        (1, 2, 3, "Deferred", 3000),
        (64, 1, 2, "Infeasible", 2000),
    ],
)
def test_resize(spec, in_effect, allocated, reason, millicores):
    held = container(in_effect, allocatedResources={"cpu": allocated})
    status = {
        "containerStatuses": [held],
        "conditions": [{"type": "PodResizePending", "reason": reason}],
    }
    assert workload(containers=[container(spec)], status=status).request.millicores == millicores


def test_a_sidecar_is_resized_too():
    status = {"initContainerStatuses": [container(3, name="side")]}
    resized = workload(initContainers=[sidecar(1, name="side")], status=status)
    assert resized.request.millicores == 3000


@pytest.mark.parametrize(
    ("spec", "qos"),
    [
        ({"containers": [guaranteed(2)]}, Qos.DEDICATED),
        ({"containers": [guaranteed(2)], "initContainers": [guaranteed(1)]}, Qos.DEDICATED),
        ({"resources": {"limits": {"cpu": 2, "memory": "1Gi"}}}, Qos.DEDICATED),
        ({"containers": [guaranteed("1500m")]}, Qos.SHARED),
        ({"containers": [guaranteed(2)], "overhead": {"cpu": "250m"}}, Qos.DEDICATED),
        ({"containers": [guaranteed(2), guaranteed("100m", name="side")]}, Qos.DEDICATED),
        ({"containers": [guaranteed("500m"), guaranteed("500m", name="side")]}, Qos.SHARED),
        ({"containers": [guaranteed(2)], "initContainers": [container()]}, Qos.SHARED),
        ({"containers": [guaranteed(2, requests={"cpu": 1})]}, Qos.SHARED),
        ({"containers": [container(limits={"cpu": 2})]}, Qos.SHARED),
        ({}, Qos.SHARED),
    ],
)
def test_only_guaranteed_pods_with_whole_cpus_are_dedicated(spec, qos):
    assert workload(**spec).request.qos is qos


@pytest.mark.parametrize(("written", "size"), [("1126400m", 1127), ("1e3", 1000), ("1G", 10**9)])
def test_sizes_as_the_server_prints_them(written, size):
    cluster = read(pod(containers=[container(requests={"memory": written})]))
    assert (cluster.pending[0].workload.request.memory, cluster.notes) == (size, [])


def test_millibytes_are_refused_in_a_manifest_and_noted_in_a_dump():
    containers = [container(requests={"memory": "512m"})]
    assert "requests.memory: '512m' means thousandths of a byte; write 512Mi" in refusal(
        pod(containers=containers)
    )
    cluster = read(pod(containers=containers, meta={"uid": "1"}))
    assert cluster.pending[0].workload.request.memory == 1
    assert "512Mi" in cluster.notes[0]


@pytest.mark.parametrize(
    ("requests", "remedy"),
    [
        ({"memory": "1GB"}, "write 1Gi"),
        ({"disk": "1Gi"}, "write ephemeral-storage"),
        ({"hugepages-3Mi": "3Mi"}, "like hugepages-2Mi"),
        ({"cpu": -1}, "is negative"),
    ],
)
def test_bad_requests(requests, remedy):
    assert remedy in refusal(pod(containers=[container(requests=requests)]))


def test_during_a_resize_of_the_whole_pod_its_larger_size_counts():
    shrinking = pod(resources={"requests": {"cpu": 2}}) | {
        "status": {"resources": {"requests": {"cpu": 4}}}
    }
    assert read(shrinking).pending[0].workload.request.millicores == 4000
