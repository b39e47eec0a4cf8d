import pytest

from corelot.model.node_constraints import Toleration
from corelot.model.quantity import GIB
from corelot.model.workload import NumaPolicy, Qos, Request
from tests.formats.kubernetes.made_up import container, guaranteed, pod, refusal, workload

LEVEL = "katalyst.kubewharf.io/qos_level"
MEMORY = "katalyst.kubewharf.io/memory_enhancement"
CPU = "katalyst.kubewharf.io/cpu_enhancement"
WHOLE_NODES = '{"numa_binding": "true", "numa_exclusive": "true"}'


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({"corelot/qos": "reclaimed"}, {"qos": Qos.RECLAIMED}),
        ({"corelot/numa": "bind"}, {"qos": Qos.DEDICATED, "numa": NumaPolicy.BIND}),
        ({"corelot/whole-cores": "true"}, {"qos": Qos.DEDICATED, "whole_cores": True}),
        ({"corelot/resources": "{gpu: 1}"}, {"qos": Qos.DEDICATED, "resources": (("gpu", 1),)}),
        ({LEVEL: "shared_cores", CPU: '{"cpuset_pool": "flink"}'}, {"pool": "flink"}),
        ({LEVEL: "shared_cores", MEMORY: WHOLE_NODES}, {"numa": NumaPolicy.BIND}),
        ({LEVEL: "system_cores", MEMORY: WHOLE_NODES}, {"qos": Qos.SYSTEM}),
        ({MEMORY: WHOLE_NODES}, {"qos": Qos.DEDICATED, "numa": NumaPolicy.EXCLUSIVE}),
        ({LEVEL: "reclaimed_cores", "corelot/qos": "shared"}, {}),
        ({MEMORY: WHOLE_NODES, "corelot/numa": "any"}, {"qos": Qos.DEDICATED}),
        ({"example.com/corelot": "\x85"}, {"qos": Qos.DEDICATED}),
    ],
)
def test_annotations_override_the_class(annotations, expected):
    request = workload(containers=[guaranteed(2)], annotations=annotations).request
    assert request == Request(millicores=2000, memory=GIB, **expected)


def test_reclaimed_resources_of_katalyst_are_cpu_and_memory():
    prefix = "resource.katalyst.kubewharf.io/reclaimed_"
    limits = {f"{prefix}millicpu": "4k", f"{prefix}memory": "8Gi"}
    found = workload(containers=[container(limits=limits)], annotations={LEVEL: "reclaimed_cores"})
    assert found.request == Request(qos=Qos.RECLAIMED, millicores=4000, memory=8 * GIB)


def test_annotated_needs_add_to_those_of_the_spec():
    annotations = {"corelot/selector": "{a: b}", "corelot/tolerations": "[gpu]"}
    constraints = workload(nodeSelector={"c": "d"}, annotations=annotations).constraints
    assert (constraints.selector, constraints.tolerations) == (
        (("a", "b"), ("c", "d")),
        (Toleration("gpu"),),
    )


def test_annotated_priority_wins():
    annotations = {"corelot/priority": "7"}
    assert workload(priorityClassName="system-node-critical", annotations=annotations).priority == 7


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("corelot/whole_cores", "true", "did you mean 'corelot/whole-cores'?"),
        ("corelot/zzz", "1", "choose from"),
        ("corelot/qos", "dedicted", "did you mean 'dedicated'?"),
        ("corelot/qos", "dedicated", "ask for 2"),
        ("corelot/lend", "true", "set qos to dedicated"),
        ("corelot/near", "eth0", "a pod cannot have this, since the scheduler knows no node's dev"),
        ("corelot/isolated", "true", "a pod cannot have this"),
        ("corelot/memory-policy", "interleave", "a pod cannot have this"),
        ("corelot/limits", "{cpu: 1}", "a field of its own"),
        ("corelot/replicas", "2", "a field of its own"),
        ("corelot/resources", "{gpu", "check indents, quotes and brackets"),
        (LEVEL, "dedicated_cores", "ask for 2"),
        (MEMORY, "numa_binding", "not a JSON object"),
    ],
)
def test_a_bad_annotation_is_named(key, value, remedy):
    message = refusal(pod(containers=[container("1500m")], annotations={key: value}))
    assert f"items[0].metadata.annotations.{key}: " in message
    assert remedy in message
