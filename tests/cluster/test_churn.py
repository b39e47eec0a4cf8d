"""A thousand binds by both schedulers, while agents die, leaders change and pods are preempted."""

import json
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import ExitStack

import pytest

from corelot.model.cpuset import CpuSet
from tests.lab.control_plane import free_port
from tests.lab.kube_cluster import PODS, Cluster, bound_to_numa, node, node_of, pod
from tests.lab.node_agent import NodeAgent
from tests.support.live import eventually

pytestmark = pytest.mark.timeout(900)

CPUS, BINDS, BACKLOG = 64, 1000, 20
POOLS = {"a": "default-scheduler", "b": "default-scheduler", "c": "corelot", "d": "corelot"}


def check(pods):
    """Only the test removes pods, so no overcommitment can pass between two looks."""
    requested, exclusive = Counter(), defaultdict(list)
    for each in filter(node_of, pods.values()):
        requested[node_of(each)] += int(
            each["spec"]["containers"][0]["resources"]["requests"]["cpu"]
        )
        promise = each["metadata"].get("annotations", {}).get("scheduler.corelot/promise", "{}")
        exclusive[node_of(each)] += CpuSet.parse(json.loads(promise).get("cpus", ""))
    assert max(requested.values(), default=0) <= CPUS, requested
    assert all(len(cpus) == len(set(cpus)) for cpus in exclusive.values()), exclusive


def made_up(chance, name, pool, scheduler, **spec):
    cpu, make = chance.choice([1, 2, 4]), chance.choice([pod, bound_to_numa])
    value = make(name, cpu, scheduler=scheduler, nodeSelector={"pool": pool}, **spec)
    for amounts in value["spec"]["containers"][0]["resources"].values():
        amounts["memory"] = "16Mi"
    return value


def restart(process, start):
    process.kill()
    process.wait()
    return start()


def test_no_node_is_overcommitted(tmp_path):
    chance, port, bound, preempted = random.Random(1), free_port(), set(), set()
    with Cluster() as cluster, ExitStack() as stack:
        cluster.install("--crds", "topology")
        agents = []
        for name, pool in POOLS.items():
            cluster.create(node(name, CPUS, {"pool": pool}, memory="7Gi"))
            (folder := tmp_path / name).mkdir()
            agents.append(
                stack.enter_context(
                    NodeAgent(name, folder, cluster.kubeconfig, CPUS, reserved_cpus="")
                )
            )
            agents[-1].start()
        extender, stock = cluster.start_extender(port), cluster.start_extended_scheduler(port)
        batch = [cluster.start_scheduler("--lease", "2s") for _ in range(2)]

        def settle():
            """End the victims of preemption as a kubelet would, until nothing changes."""
            last, pods = None, cluster.pods()
            while (now := {name: node_of(each) for name, each in pods.items()}) != last:
                check(pods)
                ending = {n for n, p in pods.items() if "deletionTimestamp" in p["metadata"]}
                cluster.each(cluster.remove, [f"{PODS}/{name}" for name in ending])
                bound.update(filter(now.get, now))
                preempted.update(ending)
                time.sleep(1)
                last, pods = now, cluster.pods()
            return pods

        for wave in range(200):
            pods = settle()
            if len(bound) >= BINDS:
                break
            leaving = [
                name for name, each in pods.items() if node_of(each) and chance.random() < 0.7
            ]
            cluster.each(cluster.remove, [f"{PODS}/{name}" for name in leaving])
            for pool in set(POOLS.values()):
                there = sum(
                    p["spec"]["nodeSelector"]["pool"] == pool
                    for n, p in pods.items()
                    if n not in leaving
                )
                count = CPUS - 9 + BACKLOG - there
                cluster.create(
                    *(made_up(chance, f"{pool}-{wave}-{n}", pool, pool) for n in range(count))
                )
            agent, leader = chance.choice(agents), chance.randrange(2)
            agent.kill()
            agent.start()
            if wave % 3 == 0:
                batch[leader] = restart(
                    batch[leader], lambda: cluster.start_scheduler("--lease", "2s")
                )
            elif wave % 3 == 1:
                batch[leader].send_signal(signal.SIGSTOP)
                time.sleep(3.5)
                batch[leader].send_signal(signal.SIGCONT)
            else:
                extender = restart(extender, lambda: cluster.start_extender(port))
                stock = restart(stock, lambda: cluster.start_extended_scheduler(port))
            time.sleep(3)
            settle()
            # Where two schedulers see the same free room, both may take it. So these come alone.
            urgent = {"priorityClassName": "system-cluster-critical"}
            names = [f"urgent-{wave}-{pool}" for pool in set(POOLS.values())]
            for name in names:
                cluster.create(
                    made_up(chance, name, name.split("-", 2)[2], "default-scheduler", **urgent)
                )
            eventually(
                lambda names=names: all(node_of(settle()[name]) for name in names), patience=90
            )
        print(f"{len(bound)} binds, {len(preempted)} preempted, in {wave} waves")
        assert len(bound) >= BINDS
        assert preempted
        logs = [agent.log() for agent in agents] + [
            f.read_text() for f in cluster.folder.glob("corelot-*.log")
        ]
        assert not any("Traceback" in each for each in logs)
