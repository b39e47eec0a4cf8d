"""Kubernetes' hard constraints in a plan. The lab holds these answers to kube-scheduler's."""

from collections import Counter

import pytest

from corelot.auction.whatif.plan import build_plan_input, make_plan
from corelot.model.settings import AuctionConfig, StrategyName
from tests.formats.kubernetes.made_up import controller, node, read
from tests.support import constraints
from tests.support.constraints import CASES, REQUIRED

ZONES = [node(f"n{number}", labels={"zone": str(number % 3)}) for number in range(6)]
WEB = {"labelSelector": {"matchLabels": {"app": "web"}}, "topologyKey": "zone"}
PORT = {"containers": [{"name": "app", "ports": [{"containerPort": 80, "hostPort": 80}]}]}


def result_of(*objects, strategy=StrategyName.SPREAD, drain=()):
    cluster = read(*objects)
    return make_plan(
        build_plan_input(
            cluster.nodes, cluster.running, cluster.pending, AuctionConfig(strategy=strategy), drain
        )
    ).result


def zones_of(result):
    return Counter(int(award.node[1]) % 3 for award in result.assignments.values())


@pytest.mark.parametrize("name", CASES)
def test_which_nodes_take_a_pod(name):
    case, world = CASES[name], constraints.world(CASES[name], "")
    taking = [n for n in "abcd" if result_of(*world, constraints.probe(case, "", n)).assignments]
    assert "".join(taking) == case.fits


@pytest.mark.parametrize("strategy", StrategyName)
def test_rules_see_the_earlier_winners_of_a_batch(strategy):
    def placed(replicas, **spec):
        return result_of(
            *ZONES, controller("Deployment", replicas=replicas, pod_spec=spec), strategy=strategy
        )

    assert len({award.node for award in placed(8, **PORT).assignments.values()}) == 6
    assert zones_of(placed(5, affinity={"podAntiAffinity": {REQUIRED: [WEB]}})) == {
        0: 1,
        1: 1,
        2: 1,
    }
    assert list(zones_of(placed(5, affinity={"podAffinity": {REQUIRED: [WEB]}})).values()) == [5]
    assert zones_of(placed(9, topologySpreadConstraints=[WEB])) == {0: 3, 1: 3, 2: 3}


def test_a_pod_whose_company_comes_later_in_the_batch_is_placed():
    cache = controller(
        "Deployment", "cache", pod_spec={"affinity": {"podAffinity": {REQUIRED: [WEB]}}}
    )
    assert list(zones_of(result_of(*ZONES, cache, controller("Deployment"))).values()) == [2]


@pytest.mark.parametrize("strategy", StrategyName)
def test_a_daemon_sets_port_is_seen_by_the_rest(strategy):
    work = controller("DaemonSet", "proxy", pod_spec=PORT), controller("Deployment", pod_spec=PORT)
    refusal = result_of(*ZONES, *work, strategy=strategy).refusals["web.0"]
    assert refusal.message == (
        "fits none of 6 nodes (6 with its host port taken); "
        "on the nearest miss, n0: needs host port 80/TCP, which is taken"
    )


def test_one_node_and_an_explanation_know_the_rules_too(plan):
    web = controller("Deployment", replicas=2, pod_spec=PORT)
    assert plan(ZONES[0], web, status=1)["unplaced"]["web.1"]["reason"] == "ports"
    assert plan(*ZONES, web, "--explain", "web.1")["explain"]["refusing_nodes"] == {"ports": 1}
