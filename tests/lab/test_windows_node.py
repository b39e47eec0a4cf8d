"""The node agent under Wine, with a real API server and a stand-in runtime on a named pipe."""

import json
import os
import signal
import time
from contextlib import ExitStack

import pytest

from corelot.model.cpuset import CpuSet
from tests.lab.cri_runtime import SCRIPT, CriRuntime
from tests.lab.kube_cluster import AT_ONCE, PODS, Cluster, node
from tests.lab.test_node_agent import attributes, condition, notes
from tests.lab.wine import on_drive, own_wine
from tests.support.live import eventually
from tests.support.needs import REPOSITORY
from tests.support.pods import bound, container, pod

ALL, RESERVED = CpuSet.parse("0-34,64-98"), CpuSet.parse("0")
IDLE, NORMAL = "64", "32"


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as made:
        made.install("--crds", "topology", "--windows-image", "corelot:windows")
        yield made


@pytest.fixture(scope="module")
def wine():
    with own_wine() as made:
        made.env["PYTHONPATH"] += f";{on_drive(REPOSITORY)}"
        yield made


class WindowsNode(ExitStack):
    def __init__(self, name, cluster, wine):
        super().__init__()
        self.name, self._cluster, self._wine = name, cluster, wine
        cluster.create(node(name, 70, {"kubernetes.io/os": "windows"}))
        template = cluster.get(
            "/apis/apps/v1/namespaces/kube-system/daemonsets/corelot-agent-windows"
        )
        spec = {**template["spec"]["template"]["spec"], "nodeName": name}
        metadata = {"name": f"agent-{name}", "namespace": "kube-system"}
        cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        kubeconfig = cluster.kubeconfig_of("kube-system", "corelot-agent", f"agent-{name}")
        self.runtime = self.enter_context(CriRuntime(wine))
        self.kubelet = self.runtime.folder
        wine.env["CORELOT_HOME"] = on_drive(wine.folder / name)
        self._flags = "--kubeconfig", on_drive(kubeconfig), "--node-name", name
        self._flags += "--cri-pipe", self.runtime.pipe, "--kubelet-dir", on_drive(self.kubelet)
        self._corelot = SCRIPT, "corelot", on_drive(self.runtime.folder)
        self.callback(self.kill)

    def start(self, mode="enforcing", *, unchanged=False):
        program = ("-m", "corelot") if unchanged else self._corelot
        self._agent = self._wine.start(*program, "kube", "agent", *self._flags)
        self.until_mode(mode)

    def until_mode(self, mode):
        eventually(
            lambda: (
                self._agent.poll() is not None
                or attributes(self._cluster, self.name).get("agent") == mode
            )
        )
        assert self._agent.poll() is None, self.kill()

    def kill(self):
        """Return its log."""
        for pid in self._wine.pids(self.name):
            os.kill(pid, signal.SIGKILL)
        if self._agent.stderr.closed:
            return ""
        with self._agent:
            self._agent.wait()
            os.set_blocking(self._agent.stderr.fileno(), False)
            log = (self._agent.stderr.buffer.read() or b"").decode()
        print(log)
        assert "Traceback" not in log
        return log

    def status(self):
        return self._wine.json("status")

    def release(self):
        return json.loads(
            self._wine.python(*self._corelot, "kube", "release", "--json", *self._flags)[0]
        )

    def run(self, value, **options):
        return self.runtime.start(
            self._cluster.request("POST", PODS, bound(value, self.name)), **options
        )

    def until_cpus(self, key, cpus):
        eventually(lambda: self.runtime.cpus(key), cpus.__eq__)

    def until_pinned(self, name):
        _, message = eventually(
            lambda: condition(self._cluster, name), lambda c: c and c[0] == "True"
        )
        return CpuSet.parse(message.split()[3])


def guaranteed(name, cpu, **keys):
    return pod(name, container("app", cpu), scheduler="default-scheduler", **keys)


def test_containers_through_events_restarts_and_release(cluster, wine):
    with WindowsNode("first", cluster, wine) as here:
        runtime = here.runtime
        web = here.run(pod("web", scheduler="default-scheduler"))
        here.start()
        zones = cluster.get("/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies/first")[
            "zones"
        ]
        assert [zone["resources"][0]["capacity"] for zone in zones] == ["35", "35"]
        here.until_cpus(web, ALL - RESERVED)

        db = here.run(guaranteed("db", 40), rate=5714)
        own = here.until_pinned("db")
        assert (runtime.cpus(db), len(own), runtime.rate(db)) == (own, 40, 10_000)
        assert min(own) < 64 < max(own)
        assert runtime.cpus(web) == ALL - RESERVED - own
        assert runtime.updates[-3:] == [web, db, db]  # The CPUs leave, they join, and the cap goes.

        vm = here.run(guaranteed("vm", 2), hyper_v=True)
        pinned, why = eventually(lambda: condition(cluster, "vm"))
        assert (pinned, "Hyper-V" in why, vm in runtime.updates) == ("False", True, False)
        eventually(lambda: "Hyper-V" in notes(cluster, "FailedPinning").get("vm", ""))
        assert here.status()["placed"]["default/vm"]["problem"] == "not_enforced"
        runtime.stop(vm)
        cluster.request("DELETE", f"{PODS}/vm", AT_ONCE)

        batch = here.run(pod("batch", scheduler="default-scheduler", qos="reclaimed"))
        eventually(lambda: runtime.tell(f"priority {batch}") == IDLE)
        assert runtime.cpus(batch).isdisjoint(own)

        runtime.tell("down")
        runtime.set_job(db, [(0, 1)], 10_000)
        runtime.tell("up")
        here.until_cpus(db, own)

        here.kill()
        runtime.stop(db)
        again = runtime.start(cluster.get(f"{PODS}/db"), rate=5714)
        here.start()
        here.until_cpus(again, own)
        eventually(lambda: runtime.rate(again) == 10_000)
        settled = runtime.updates.count(again)
        time.sleep(2.5)
        assert runtime.updates.count(again) == settled
        assert here.status()["agent"]["problems"] == []

        assert here.release() == {"node": "first", "containers": 3, "problems": [], "notes": []}
        assert {runtime.cpus(each) for each in (web, again, batch)} == {ALL}
        assert (runtime.rate(again), runtime.tell(f"priority {batch}")) == (5714, NORMAL)
        assert (condition(cluster, "db"), attributes(cluster, "first")) == (None, {})


def test_a_pin_that_did_not_take_is_never_shown_as_pinned(cluster, wine):
    with WindowsNode("second", cluster, wine) as here:
        here.runtime.drops_affinity = True
        here.start()
        key = here.run(guaranteed("old", 2), rate=286)
        pinned, why = eventually(lambda: condition(cluster, "old"))
        assert (pinned, f"its Job Object has {ALL}" in why) == ("False", True)
        here.until_mode("observing")
        assert (here.runtime.updates.count(key) <= 2, here.runtime.rate(key)) == (True, 286)

        here.runtime.drops_affinity = False  # As after an upgrade.
        here.runtime.tell("down")
        here.runtime.tell("up")
        assert here.until_pinned("old") == here.runtime.cpus(key)
        here.until_mode("enforcing")

        # Wine's own jobs cannot be asked for their affinity.
        here.kill()
        here.start(unchanged=True)
        eventually(lambda: condition(cluster, "old")[0] == "False")


def test_it_only_observes_under_the_static_policy(cluster, wine):
    with WindowsNode("third", cluster, wine) as here:
        (here.kubelet / "cpu_manager_state").write_text('{"policyName": "static"}')
        here.run(guaranteed("theirs", 2))
        here.start("observing")
        agent = here.status()["agent"]
        assert (agent["enforcement"], here.runtime.updates) == ("none", [])
        assert "cpuManagerPolicy is static" in agent["warnings"][0]
