"""corelot beside the real kube-scheduler, on a server that has none of our CRDs."""

import pytest

from tests.lab.kube_cluster import Cluster, node_of, refusal_of
from tests.support import constraints
from tests.support.live import eventually

CASES = {
    **constraints.CASES,
    **{f"random {seed}": constraints.random_case(seed) for seed in range(60)},
}
TAGS = {name: str(number) for number, name in enumerate(CASES)}


@pytest.fixture(scope="module")
def answers():
    """Ask each scheduler about each node of every case."""
    with Cluster() as cluster:
        cluster.install()
        objects = [
            each for name, case in CASES.items() for each in constraints.world(case, TAGS[name])
        ]
        cluster.create(*(each for each in objects if each["kind"] == "Namespace"))
        cluster.create(*(each for each in objects if each["kind"] != "Namespace"))
        cluster.start_kube_scheduler("--kube-api-qps=1000", "--kube-api-burst=1000")
        cluster.start_scheduler()
        return {
            scheduler: {node: _taken(cluster, scheduler, node) for node in "abcd"}
            for scheduler in ("default-scheduler", "corelot")
        }


def _taken(cluster, scheduler, node):
    def probes():
        listed = cluster.get("/api/v1/pods?fieldSelector=metadata.name=probe")["items"]
        return {each["metadata"]["namespace"]: each for each in listed}

    cluster.create(
        *(constraints.probe(case, TAGS[name], node, scheduler) for name, case in CASES.items())
    )
    pods = eventually(
        probes, lambda seen: all(node_of(p) or refusal_of(p) for p in seen.values()), patience=60
    )
    cluster.each(
        cluster.remove, [f"/api/v1/namespaces/{namespace}/pods/probe" for namespace in pods]
    )
    return {name for name, tag in TAGS.items() if node_of(pods[f"ns{tag}"])}


@pytest.mark.parametrize("name", CASES)
def test_both_schedulers_let_a_pod_onto_the_same_nodes(answers, name):
    theirs, ours = (
        "".join(n for n, taken in each.items() if name in taken) for each in answers.values()
    )
    assert ours == theirs
    assert CASES[name].fits in (None, theirs)
