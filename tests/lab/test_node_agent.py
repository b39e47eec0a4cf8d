"""Node agents against a real API server, under the rights that they ship with."""

import json
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from corelot.agent.katalyst.messages import AdviceRequest, CalculationEntries
from corelot.formats.kubernetes.index import Kind, path_of
from corelot.formats.kubernetes.scheduler_contract import (
    NUMA_ASSIGNMENT,
    OPT_OUT,
    PINNED,
    PRIVILEGED,
)
from corelot.formats.kubernetes.tsc_labels import RATE
from corelot.kube.agent import pod_resources as api
from corelot.kube.agent.node_controller import power_path
from corelot.kube.manifests.parts import MANAGED
from corelot.model.cpuset import CpuSet
from tests.lab.control_plane import MERGE, RefusedError, free_port
from tests.lab.kube_cluster import NODES, PODS, Cluster, node, numa_assignment_of
from tests.lab.node_agent import TSC, NodeAgent
from tests.support.katalyst import ScriptedAdvisor, entry, pool, response
from tests.support.live import eventually
from tests.support.needs import REPOSITORY
from tests.support.nri_runtime import CreationError, cpus_in, quota_in
from tests.support.pods import bound, container, pod

cpus = CpuSet.parse
EXAMPLE = list(yaml.safe_load_all((REPOSITORY / "examples/power-two-nodes.yaml").read_text()))


@pytest.fixture(scope="module")
def cluster():
    """It starts without the CRDs, which the first test installs."""
    with Cluster() as made:
        made.install()
        made.request("POST", "/api/v1/namespaces", {"metadata": {"name": "intel-power"}})
        yield made


@pytest.fixture
def with_crds(cluster):
    if not find(cluster, power_path(Kind.POWER_NODE)):
        cluster.install("--crds", "topology", "--crds", "power")
        eventually(lambda: find(cluster, power_path(Kind.POWER_NODE)))


@pytest.fixture
def new_agent(cluster):
    def make(name, cpus=8, labels=None, **settings):
        cluster.create(node(name, cpus, labels, memory="7Gi"))
        own = bound(pod(f"agent-{name}", scheduler="default-scheduler"), name)
        own["metadata"]["namespace"] = "kube-system"
        own["spec"]["serviceAccountName"] = "corelot-agent"
        cluster.create(own)
        kubeconfig = cluster.kubeconfig_of("kube-system", "corelot-agent", f"agent-{name}")
        cluster.request(
            "PATCH",
            f"/api/v1/namespaces/kube-system/pods/agent-{name}/status",
            {"status": {"phase": "Succeeded"}},  # So that it takes no room.
            MERGE,
        )
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="corelot-test-")))
        made.append(stack.enter_context(NodeAgent(name, folder, kubeconfig, cpus, **settings)))
        return made[-1]

    made = []
    with ExitStack() as stack:
        yield make
        for agent in made:
            assert not agent.process or "Traceback" not in agent.log(), agent.log()


def find(cluster, path):
    try:
        return cluster.get(path)
    except RefusedError:
        return None


def attributes(cluster, name):
    found = find(cluster, f"{path_of(Kind.TOPOLOGY)}/{name}") or {"attributes": []}
    return {each["name"].removeprefix("corelot/"): each["value"] for each in found["attributes"]}


def power_node(cluster, name):
    return (find(cluster, f"{power_path(Kind.POWER_NODE)}/{name}") or {}).get("spec", {})


def condition(cluster, name):
    found = cluster.get(f"{PODS}/{name}")["status"].get("conditions", ())
    return next(((c["status"], c["message"]) for c in found if c["type"] == PINNED), None)


def until_enforcing(cluster, agent):
    eventually(
        lambda: agent.status() and attributes(cluster, agent.name).get("agent") == "enforcing"
    )


def run(cluster, agent, value, numa_assignment=None):
    return agent.runtime.start(
        cluster.request("POST", PODS, bound(value, agent.name, numa_assignment))
    )


def notes(cluster, reason):
    events = cluster.get("/apis/events.k8s.io/v1/events")["items"]
    return {each["regarding"]["name"]: each["note"] for each in events if each["reason"] == reason}


def test_without_any_crd_it_runs_and_says_what_is_missing(cluster, new_agent, cli, monkeypatch):
    agent, port = new_agent("bare"), free_port()
    agent.start("--metrics", str(port))
    [warning] = eventually(lambda: (status := agent.status()) and status["agent"]["warnings"])
    assert "NodeResourceTopology: its CRD is not installed" in warning
    assert cpus_in(run(cluster, agent, pod("plain", scheduler="other"))) == cpus("2-7")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    eventually(lambda: not agent.status()["agent"]["problems"])
    with opener.open(f"http://127.0.0.1:{port}/healthz") as reply:
        assert json.load(reply)["healthy"]
    with opener.open(f"http://127.0.0.1:{port}/metrics") as reply:
        assert 'corelot_instance_cpus{name="default/plain"} 6' in reply.read().decode()
    monkeypatch.setenv("CORELOT_HOME", str(agent.client.home.path))
    shown = " ".join(cli("status").out.split())
    assert all(each in shown for each in ("through NRI", "default/plain", "CRD is not installed"))
    assert "from Kubernetes only" in cli("down", status=1).err
    cluster.request(
        "PATCH", f"{NODES}/bare", {"metadata": {"labels": {"cpumanager": "false"}}}, MERGE
    )
    eventually(lambda: "dedicatedCpuPlacement" in str(agent.status()["agent"]["warnings"]))
    agent.process.terminate()
    assert agent.process.wait() == 0
    assert "belongs to `corelot kube agent`" in cli("down", status=1).err


@pytest.mark.usefixtures("with_crds")
def test_the_two_node_power_example_writes_nothing_on_the_other_node(cluster, new_agent):
    def write(method, each):
        path = power_path(Kind(each["kind"]))
        named = f"{path}/{each['metadata']['name']}"
        cluster.request(
            method, path if method == "POST" else named, each, *[MERGE] * (method == "PATCH")
        )

    def until_shared(agent, text):
        eventually(
            lambda: power_node(cluster, agent.name),
            lambda spec: spec and spec.get("sharedPool") == text,
        )

    one, two = new_agent("node1", 64), new_agent("node2", 64, {RATE: "2000000000"})
    as_found = two.clocks()
    profile1, profile2, workload1, workload2 = EXAMPLE
    broken = {**profile1, "metadata": {"name": "broken"}, "spec": {"name": "broken", "epp": "max"}}
    for each in (broken, workload1, profile2, profile1):
        write("POST", each)
    one.start()
    two.start()
    until_shared(one, "shared-node1 || 2500000 || 1500000 || 2-63")
    until_shared(two, None)
    assert [power_node(cluster, each)["unaffectedCores"] for each in ("node1", "node2")] == [
        "0-1",
        "0-63",
    ]
    assert two.clocks() == as_found
    assert "PowerProfile/broken is left out" in one.status()["agent"]["warnings"][0]
    first = one.clocks()
    assert [first[cpu, "scaling_max_freq"][0] for cpu in (1, 2)] == ["3600000", "2500000"]

    write("POST", workload2)
    until_shared(two, "shared-node2 || 2600000 || 1600000 || 5-63")
    assert power_node(cluster, "node2")["unaffectedCores"] == "0-4"
    one.kill()
    one.start()
    write("PATCH", {**profile2, "spec": {"max": 2700}})
    until_shared(two, "shared-node2 || 2700000 || 1600000 || 5-63")
    eventually(lambda: one.status() and not one.status()["agent"]["problems"])
    cluster.remove(f"{power_path(Kind.POWER_WORKLOAD)}/shared-node2-workload")
    until_shared(two, None)
    assert values_of(two.clocks()) == values_of(as_found)
    assert one.clocks() == first

    nodes = [cluster.get(f"{NODES}/{each}") for each in ("node1", "node2")]
    assert nodes[0]["status"]["allocatable"]["power.intel.com/performance"] == "25"
    assert [each["metadata"]["labels"][RATE] for each in nodes] == [str(TSC), "2000000000"]

    one.kill()
    assert one.release()["problems"] == []
    assert values_of(one.clocks()) == values_of(as_found)
    left = cluster.get(f"{NODES}/node1")
    assert "power.intel.com" not in json.dumps(left["status"])
    assert RATE not in left["metadata"]["labels"]
    assert not power_node(cluster, "node1")


def values_of(clocks):
    return {key: value for key, (value, _) in clocks.items()}


@pytest.mark.usefixtures("with_crds")
def test_katalysts_advisor_is_told_of_real_pods_only(cluster, new_agent):
    agent, level = new_agent("advised", ramp_up=0), "katalyst.kubewharf.io/qos_level"
    with ScriptedAdvisor(socket := agent.folder / "cpu_advisor.sock", get_advice=True) as advisor:
        agent.start("--advisor", socket)
        until_enforcing(cluster, agent)
        theirs = pod("theirs", container("app", 2), annotations={level: "dedicated_cores"})
        web = pod("front", container("app", "500m"), container("log", "100m"), scheduler="other")
        for each in (theirs, pod("ours", container("app", 1), scheduler="other")):
            run(cluster, agent, each, {1: 2000})
        shared = run(cluster, agent, web)
        uids = {n: cluster.get(f"{PODS}/{n}")["metadata"]["uid"] for n in ("theirs", "front")}

        def last_request():
            advisor.say(b"")
            return next(reversed(advisor.received("GetAdvice")), AdviceRequest()).entries

        entries = eventually(last_request, lambda found: uids["front"] in found)
        assert {key for key, each in entries.items() if "" not in each.entries} == {*uids.values()}
        log = entries[uids["front"]].entries["log"].metadata
        assert (log.pod_namespace, log.pod_name, log.request_millicores) == (
            "default",
            "front",
            100,
        )
        # Katalyst would take `ours` for shared work, so its CPU counts as reserved.
        [reserved] = entries["reserve"].entries[""].allocation.assignments.values()
        assert len(cpus(reserved)) == 3

        advice = response(
            pool("reserve", ("R", 3)), pool("share", ("S", 1)), pool("other", ("O", 2))
        )
        advice.entries[uids["theirs"]] = CalculationEntries(
            {"app": entry("dedicated", ("X", 2, 1))}
        )
        advice.entries[uids["front"]] = CalculationEntries({"app": entry("other")})
        eventually(
            lambda: (
                advisor.say(advice) or agent.status()["placed"]["default/front"]["pool"] == "other"
            )
        )
        eventually(lambda: len(cpus_in(shared)) == 2)


@pytest.mark.usefixtures("with_crds")
def test_a_time_of_day_counts_on_its_own_node_only(cluster, new_agent):
    def create(kind, name, /, **spec):
        metadata = {"name": name, "namespace": "intel-power"}
        body = {
            "apiVersion": "power.intel.com/v1",
            "kind": kind,
            "metadata": metadata,
            "spec": spec,
        }
        cluster.request("POST", power_path(kind), body)
        stack.callback(cluster.request, "DELETE", f"{power_path(kind)}/{name}")

    def highest(agent):
        return [int(agent.clocks()[cpu, "scaling_max_freq"][0]) // 1000 for cpu in (0, 2, 7)]

    night, day = agents = new_agent("night"), new_agent("day")
    for agent in agents:
        agent.start()
        until_enforcing(cluster, agent)
    labelled = pod("tuned", container("app", 2), scheduler="other")
    labelled["metadata"]["labels"] = {"app": "db"}
    assert cpus_in(run(cluster, night, labelled)) == cpus("2-3")
    earlier, later = (time.strftime("%H:%M", time.gmtime(time.time() + s)) for s in (-3600, 3600))
    pods = [{"labels": {"matchLabels": {"app": "db"}}, "target": "balance-power"}]
    schedule = [
        {"time": earlier, "powerProfile": "slow", "pods": pods},
        {"time": later, "powerProfile": "performance"},
    ]
    with ExitStack() as stack:
        create(Kind.POWER_PROFILE, "slow", name="slow", min=1200, max=1500, shared=True)
        create(Kind.TIME_OF_DAY, "night", reservedCPUs=[0, 1], schedule=schedule)
        eventually(lambda: highest(night), [3600, 2400, 1500].__eq__)
        assert highest(day) == [3600] * 3
    eventually(lambda: highest(night), ([3600] * 3).__eq__)


@pytest.mark.usefixtures("with_crds")
def test_pods_through_restarts_drift_and_release(cluster, new_agent):
    cluster.kubectl("label", "namespace", "default", f"{PRIVILEGED}=true")
    agent = new_agent("worker", 16)
    agent.start()
    until_enforcing(cluster, agent)
    web = run(cluster, agent, pod("web", container("app", "1500m"), scheduler="other"))
    free = run(cluster, agent, pod("free", scheduler="other", annotations={OPT_OUT: "true"}))
    db = run(cluster, agent, pod("db", container("app", 4), numa="bind"), {1: 4000})
    assert (cpus_in(db), (db / "cpuset.mems").read_text()) == (cpus("8-11"), "1")
    assert (cpus_in(web), cpus_in(free)) == (cpus("2-7,12-15"), cpus(""))
    assert (web / "cpuset.mems").read_text() == ""
    assert [*map(quota_in, (db, db.parent, web))] == ["max", "max", "150000"]
    assert eventually(lambda: condition(cluster, "db")) == (
        "True",
        "It has CPU 8-11 on NUMA node 1",
    )

    big = pod("big", container("app", 7), numa="bind", scheduler="other")
    with pytest.raises(CreationError, match=r"node 0 has 6 and .*, node 1 has 4"):
        run(cluster, agent, big)
    assert "needs 7 free CPUs" in eventually(lambda: notes(cluster, "FailedPinning"))["big"]
    assert eventually(lambda: condition(cluster, "big"))[0] == "False"

    agent.kill()
    late = run(cluster, agent, pod("late", container("app", 2)), {0: 2000})
    assert not cpus_in(late)
    agent.start()
    eventually(lambda: cpus_in(late) == cpus("2-3") and cpus_in(web) == cpus("4-7,12-15"))
    assert (cpus_in(db), quota_in(late.parent)) == (cpus("8-11"), "max")
    assert "while the agent was away" in eventually(lambda: notes(cluster, "PinnedLate"))["late"]

    # Deleted by force, it keeps its CPUs for as long as it runs.
    agent.runtime.restart()
    cluster.remove(f"{PODS}/db")
    (web / "cpuset.cpus").write_text("0")
    eventually(lambda: cpus_in(web) == cpus("4-7,12-15"))
    assert "default/big" in agent.status()["unplaced"]
    agent.runtime.stop(db)
    big = agent.runtime.start(cluster.get(f"{PODS}/big"))
    assert len(cpus_in(big)) == 7
    eventually(lambda: numa_assignment_of(cluster.get(f"{PODS}/big")))

    assert agent.release() == {"node": "worker", "containers": 3, "problems": [], "notes": []}
    assert condition(cluster, "big") is None
    assert {*map(cpus_in, (web, late, big))} == {cpus("0-15")}
    assert quota_in(late) == quota_in(late.parent) == "200000"
    assert (attributes(cluster, "worker"), cpus_in(free)) == ({}, cpus(""))
    assert not cpus_in(run(cluster, agent, pod("after", scheduler="other")))
    assert agent.runtime.calls == ["RegisterPlugin"] * 4  # Two agents, a restart and the release.


@pytest.mark.usefixtures("with_crds")
def test_reclaimed_pods_with_no_cpu_are_paused_then_evicted_within_their_budget(cluster, new_agent):
    agent = new_agent("full", evict_after="1s")
    agent.start()
    until_enforcing(cluster, agent)
    guarded = pod("guarded", qos="reclaimed")
    guarded["metadata"]["labels"] = {"budget": "none"}
    batch, guarded = (
        run(cluster, agent, each) for each in (pod("batch", qos="reclaimed"), guarded)
    )
    cluster.request("PATCH", f"{PODS}/guarded/status", {"status": {"phase": "Running"}}, MERGE)
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    spec = {"maxUnavailable": 0, "selector": {"matchLabels": {"budget": "none"}}}
    cluster.request("POST", budgets, {"metadata": {"name": "none"}, "spec": spec})
    cluster.request("PATCH", f"{budgets}/none/status", {"status": {"observedGeneration": 1}}, MERGE)
    assert (quota_in(batch.parent), (batch.parent / "cpu.idle").read_text()) == ("max", "1")

    hog = run(cluster, agent, pod("hog", container("app", 6)), {0: 2000, 1: 4000})
    assert (quota_in(batch.parent), cpus_in(batch), cpus_in(hog)) == (
        "1000",
        cpus("0-1"),
        cpus("2-7"),
    )
    assert "had no CPU" in eventually(lambda: notes(cluster, "Evicted"))["batch"]
    assert "deletionTimestamp" in cluster.get(f"{PODS}/batch")["metadata"]
    assert "disruption budget" in eventually(lambda: notes(cluster, "FailedEviction"))["guarded"]

    eventually(lambda: quota_in(guarded.parent) == "1000")
    agent.kill()
    eventually(lambda: quota_in(guarded.parent) == "max")
    agent.start()
    cluster.remove(f"{PODS}/hog")
    agent.runtime.stop(hog)
    eventually(lambda: cpus_in(guarded) <= cpus("2-7") and quota_in(guarded.parent) == "max")


@pytest.mark.usefixtures("with_crds")
def test_an_observer_changes_nothing_and_says_why(cluster, new_agent):
    asked, beside = new_agent("asked"), new_agent("beside")
    beside.set_policy("static")
    as_found = {
        each: (each.clocks(), cluster.get(f"{NODES}/{each.name}")) for each in (asked, beside)
    }
    (asked.folder / "settings.json").write_text(
        json.dumps({"agent": {"tsc": {"hz": TSC}, "power": {"share": "balance-power"}}})
    )
    asked.start("--observe")
    beside.start()
    for agent, why in ((asked, "--observe"), (beside, "cpuManagerPolicy is static")):
        eventually(lambda name=agent.name: attributes(cluster, name).get("agent") == "observing")
        cgroup = run(cluster, agent, pod(f"on-{agent.name}", container("app", 2)), {0: 2000})
        assert (cpus_in(cgroup), quota_in(cgroup.parent)) == (cpus(""), "200000")
        assert why in agent.status()["agent"]["warnings"][0]
        assert (agent.clocks(), cluster.get(f"{NODES}/{agent.name}")) == as_found[agent]
        assert agent.runtime.updates == 0


@pytest.mark.usefixtures("with_crds")
def test_an_agent_may_write_only_what_belongs_to_its_node(cluster, new_agent):
    token = json.loads(new_agent("mine").kubeconfig.read_text())["users"][0]["user"]["token"]
    cluster.create(node("theirs"), bound(pod("service"), "mine"))
    cluster.create(
        *(bound(pod(n, qos="reclaimed"), on) for n, on in (("own", "mine"), ("far", "theirs")))
    )

    def is_allowed(method, path, body):
        try:
            cluster.request(method, path, body, *[MERGE] * (method == "PATCH"), token=token)
        except RefusedError as error:
            assert "an agent may" in str(error)  # noqa: PT017
            return False
        return True

    def patches(name, **patch):
        return is_allowed("PATCH", f"{PODS}/{name}/status", patch)

    def evicts(name, labels=MANAGED):
        metadata = {"name": name, "labels": labels}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}
        return is_allowed("POST", f"{PODS}/{name}/eviction", eviction)

    def labels(name, key):
        return is_allowed("PATCH", f"{NODES}/{name}/status", {"metadata": {"labels": {key: "1"}}})

    def publishes(kind, path, version, name):
        return is_allowed(
            "POST", path, {"apiVersion": version, "kind": kind, "metadata": {"name": name}}
        )

    assert [labels("mine", RATE), labels("mine", "pool"), labels("theirs", RATE)] == [
        True,
        False,
        False,
    ]
    topology = Kind.TOPOLOGY, path_of(Kind.TOPOLOGY), "topology.node.k8s.io/v1alpha2"
    for kind in (topology, (Kind.POWER_NODE, power_path(Kind.POWER_NODE), "power.intel.com/v1")):
        assert [publishes(*kind, "mine"), publishes(*kind, "theirs")] == [True, False]
    promise, reclaimed = (
        {"annotations": {key: "reclaimed"}} for key in (NUMA_ASSIGNMENT, "corelot/qos")
    )
    assert [patches("service", metadata=each) for each in (promise, reclaimed)] == [True, False]
    assert not patches("far", metadata=promise)
    assert not patches("service", status={"phase": "Failed"})
    assert not any([evicts("far"), evicts("service"), evicts("own", labels={})])
    assert evicts("own")


@pytest.mark.usefixtures("with_crds")
def test_it_does_not_register_while_a_pod_stops_slowly(cluster, new_agent):
    agent, slow = new_agent("stopping"), pod("slow")
    slow["spec"]["terminationGracePeriodSeconds"] = 600
    run(cluster, agent, slow)
    cluster.request("PATCH", f"{PODS}/slow/status", {"status": {"phase": "Running"}}, MERGE)
    cluster.request("DELETE", f"{PODS}/slow")
    agent.start()
    eventually(lambda: "waiting until slow has stopped" in agent.log())
    assert agent.runtime.calls == []
    cluster.remove(f"{PODS}/slow")
    until_enforcing(cluster, agent)
    agent.process.terminate()
    assert (agent.process.wait(), attributes(cluster, "stopping")["agent"]) == (0, "stopped")


@pytest.mark.usefixtures("with_crds")
def test_a_release_unpins_at_once_while_a_pod_stops_slowly(cluster, new_agent):
    agent, slow = new_agent("leaving"), pod("lingers", container("app", "100m"))
    agent.start()
    until_enforcing(cluster, agent)
    slow["spec"]["terminationGracePeriodSeconds"] = 600
    run(cluster, agent, slow)
    pinned = run(cluster, agent, pod("pinned", container("app", 2)))
    cluster.request("PATCH", f"{PODS}/lingers/status", {"status": {"phase": "Running"}}, MERGE)
    cluster.request("DELETE", f"{PODS}/lingers")
    with ThreadPoolExecutor() as pool:
        released = pool.submit(agent.release)
        eventually(lambda: (cpus_in(pinned), quota_in(pinned.parent)) == (cpus("0-7"), "200000"))
        assert agent.runtime.calls == ["RegisterPlugin"]
        cluster.remove(f"{PODS}/lingers")
        assert released.result()["problems"] == []


@pytest.mark.usefixtures("with_crds")
def test_cpus_follow_devices_and_keep_off_those_that_the_kubelet_reserves(cluster, new_agent):
    agent, gpu = new_agent("devices", 16), container("app", 2)
    gpu["resources"]["limits"]["example.com/gpu"] = "1"
    (agent.folder / "config.yaml").write_text("reservedSystemCPUs: 8-9\n")
    near = api.Devices(api.DeviceTopology([api.NumaNode(1)]))
    listing = api.Listing([api.PodDevices("train", "default", [api.ContainerDevices([near])])])
    agent.serve_pod_resources(api.CODEC.encode(listing))
    agent.start()
    until_enforcing(cluster, agent)
    assert cpus_in(run(cluster, agent, pod("train", gpu), {0: 2000})) == cpus("10-11")
    assert cpus_in(run(cluster, agent, pod("beside"))) == cpus("0-7,12-15")
