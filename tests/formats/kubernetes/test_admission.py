"""What other objects add to a pod that is yet to be made, and the fields that are refused."""

import pytest

from tests.formats.kubernetes.made_up import REQUIRED, container, controller, pod, read, refusal

STORED = {"uid": "1"}


def named(version, kind, name, **body):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}


def workloads(*objects):
    return [item.workload for item in read(*objects).pending]


def test_priority_classes_and_the_default_one():
    classes = [
        named("scheduling.k8s.io/v1", "PriorityClass", "gold", value=9),
        named("scheduling.k8s.io/v1", "PriorityClass", "plain", value=-1, globalDefault=True),
    ]
    work = pod(priorityClassName="gold"), controller("Job"), pod("q", meta=STORED, priority=0)
    assert [each.priority for each in workloads(*classes, *work)] == [9, -1, 0]


def test_a_runtime_class_adds_overhead_and_a_selector():
    scheduling = {"nodeSelector": {"kata": "yes"}, "tolerations": [{"key": "sandbox"}]}
    overhead = {"podFixed": {"cpu": "250m"}}
    kata = named("node.k8s.io/v1", "RuntimeClass", "kata", overhead=overhead, scheduling=scheduling)
    spec = {"runtimeClassName": "kata", "containers": [container("1")]}
    [found] = workloads(kata, controller("Deployment", pod_spec=spec))
    assert (found.request.millicores, found.constraints.selector) == (1250, (("kata", "yes"),))
    assert [each.key for each in found.constraints.tolerations] == ["sandbox"]
    assert "nodeSelector.kata" in refusal(kata, pod(nodeSelector={"kata": "no"}, **spec))


@pytest.mark.parametrize(
    ("item", "own", "qos", "millicores"),
    [
        ({"defaultRequest": {"cpu": "200m"}, "default": {"cpu": "2"}}, {}, "shared", 200),
        ({"default": {"cpu": "2", "memory": "1Gi"}}, {}, "dedicated", 2000),
        ({"max": {"cpu": "3"}}, {}, "shared", 3000),
        ({"defaultRequest": {"cpu": "200m"}}, {"limits": {"cpu": "1"}}, "shared", 1000),
        ({"type": "Pod", "max": {"cpu": "3"}}, {}, "shared", 0),
    ],
)
def test_a_limit_range_fills_in_new_pods_of_its_namespace(item, own, qos, millicores):
    limits = named("v1", "LimitRange", "r", spec={"limits": [{"type": "Container", **item}]})
    others = pod("q", meta=STORED), pod("r", meta={"namespace": "other"})
    new, *rest = workloads(limits, pod(containers=[container(**own)]), *others)
    assert (new.request.qos, new.request.millicores) == (qos, millicores)
    assert [each.request.millicores for each in rest] == [0, 0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"containers": [{"resources": {"request": {}}}]}, "did you mean 'requests'"),
        ({"containers": [{"resources": {"cpu": 2}}]}, "resources.cpu: Kubernetes has no"),
        ({"containers": [{"resource": {}}]}, "did you mean 'resources'"),
        ({"containers": [{"nodeSelector": {}}]}, "move it into the pod's spec"),
        ({"nodeselector": {}}, "did you mean 'nodeSelector'"),
        ({"podAntiAffinity": {}}, "move it into `affinity`"),
        ({"affinity": {"podAffinity": {REQUIRED: [{"selector": {}}]}}}, "[0].selector"),
    ],
)
def test_a_written_field_that_would_be_dropped_is_refused(spec, message):
    assert message in refusal(pod(**spec))
    assert message in refusal(controller("Deployment", pod_spec=spec))
    assert workloads(pod(meta=STORED, **spec))


def test_fields_of_newer_versions_pass():
    assert workloads(pod(hostnameOverride="a", containers=[container(restartPolicyRules=[])]))
    assert "did you mean 'replicas'" in refusal(controller("Deployment", replica=3))
