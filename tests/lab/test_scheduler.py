"""The scheduler against a real API server. Where a node has an agent, only its report is there."""

import json
import signal
import urllib.request

import pytest

from tests.lab.control_plane import MERGE, RefusedError, free_port
from tests.lab.kube_cluster import (
    NODES,
    PODS,
    Cluster,
    batch,
    bound_to_numa,
    gang,
    node,
    node_of,
    numa_assignment_of,
    pod,
    refusal_of,
    topology,
)
from tests.support import constraints
from tests.support.live import eventually

TOPOLOGIES = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/corelot-scheduler"
EVENTS = "/apis/events.k8s.io/v1/namespaces/default/events"
GIVES = "scheduling.node.kubevirt.io/tsc-frequency-"


@pytest.fixture(scope="module")
def _cluster():
    with Cluster() as cluster:
        cluster.install("--crds", "topology", "--tsc-labels")
        yield cluster


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    for collection in (PODS, NODES, TOPOLOGIES, LEASE):
        _cluster.remove(collection)


@pytest.fixture
def start(cluster):
    started = []

    def start_one(*flags):
        started.append(cluster.start_scheduler(*flags))
        return started[-1]

    yield start_one
    for process in started:
        process.kill()
        process.wait()
        print(process.log())
        assert "Traceback" not in process.log()


def events_of(cluster, name):
    listed = cluster.get(f"{EVENTS}?fieldSelector=regarding.name={name}")["items"]
    return {each["reason"]: each["note"] for each in listed}


def test_a_pod_is_told_why_it_waits_and_is_bound_when_room_appears(cluster, start):
    cluster.create(node("a", 4), pod("theirs", 3, scheduler="other", nodeName="a"), pod("web", 2))
    cluster.create(
        pod("foreign", scheduler="other"), pod("gated", schedulingGates=[{"name": "wait"}])
    )
    port = free_port()
    start("--metrics", str(port))
    [why] = cluster.until_decided("web")
    assert why.startswith("cpu: needs 2 CPUs in a shared pool; 1 left")
    assert eventually(lambda: events_of(cluster, "web")) == {"FailedScheduling": why}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as reply:
        assert b"corelot_scheduler_waiting 1.0" in reply.read()
    with opener.open(f"http://127.0.0.1:{port}/healthz") as reply:
        assert json.load(reply)["healthy"]

    cluster.request("PATCH", f"{PODS}/theirs/status", {"status": {"phase": "Succeeded"}}, MERGE)
    assert cluster.until_bound("web") == "a"
    eventually(lambda: "Scheduled" in events_of(cluster, "web"))
    assert [node_of(cluster.pods()[name]) for name in ("foreign", "gated")] == [None, None]
    cluster.request("PATCH", f"{PODS}/gated", {"spec": {"schedulingGates": None}}, MERGE)
    assert cluster.until_bound("gated") == "a"


def test_higher_priority_goes_first_and_what_is_stuck_blocks_nothing(cluster, start):
    urgent = {"priorityClassName": "system-cluster-critical"}
    claims = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
    cluster.create(
        node("a", 4),
        pod("low", 3),
        pod("small", 1),
        pod("odd", 0, annotations={"corelot/qos": "gold"}),
    )
    cluster.create(pod("high", 3, **urgent), pod("huge", 9, **urgent), pod("claiming", 0, **claims))
    start()
    high, small, low, claiming, odd = cluster.until_decided(
        "high", "small", "low", "claiming", "odd"
    )
    assert (high, small, low[:4]) == ("a", "a", "cpu:")
    assert claiming.startswith("unsupported: corelot cannot evaluate resourceClaims; leave out")
    assert "corelot/qos: 'gold' is not known here" in odd


def test_numa_fit_is_exact_also_for_the_next_leader(cluster, start):
    cluster.create(node("a", 16), topology("a", 8, 8), node("plain", 64))
    cluster.create(bound_to_numa("one", 5), bound_to_numa("two", 5))
    first = start()
    assert cluster.until_decided("one", "two") == ["a", "a"]
    numa_assignments = [numa_assignment_of(each) for each in cluster.pods().values()]
    assert sorted(numa_assignments, key=str) == [
        {n: {"cpu": 5000, "memory": 1 << 30}} for n in "01"
    ]
    first.terminate()
    assert first.wait() == 0

    cluster.create(bound_to_numa("three", 4))
    start()  # The Lease was given up, so it leads at once.
    [why] = cluster.until_decided("three")
    assert "node 0 has 3 and 127Gi, node 1 has 3 and 127Gi" in why
    assert "1 without an agent" in why
    freed = numa_assignment_of(cluster.pods()["two"]).keys()
    cluster.remove(f"{PODS}/two")
    cluster.until_bound("three")
    assert numa_assignment_of(cluster.pods()["three"]).keys() == freed


def test_containers_of_a_bound_pod_count_together(cluster, start):
    init = [
        {"name": "init", "image": "app", "resources": {"limits": {"cpu": "1", "memory": "1Gi"}}}
    ]
    pair = bound_to_numa("pair", 2, nodeSelector={"kubernetes.io/hostname": "small"})
    pair["spec"]["containers"].append({**pair["spec"]["containers"][0], "name": "second"})
    cluster.create(node("a", 64), topology("a", 32, 32), node("small", 9), topology("small", 4, 4))
    on_small = {"nodeSelector": {"kubernetes.io/hostname": "small"}}
    cluster.create(*(bound_to_numa(name, 26, initContainers=init) for name in ("x", "y")))
    cluster.create(bound_to_numa("two", 2, **on_small), bound_to_numa("three", 3, **on_small))
    start()
    assert cluster.until_decided("x", "y", "two", "three") == ["a", "a", "small", "small"]
    cluster.create(pair)
    assert cluster.until_decided("pair")[0].startswith(("cpu:", "numa:"))


def test_what_needs_pinning_waits_for_an_agent_in_the_pool(cluster, start):
    cluster.create(node("a", 4, {"pool": "trial"}), node("outside", 64), topology("outside", 64))
    cluster.create(pod("whole", 2, guaranteed=True), bound_to_numa("db", 1), pod("large", 8))
    start("--node-selector", "pool=trial")
    whole, db, large = cluster.until_decided("whole", "db", "large")
    assert (whole, db[:6], large[:4]) == ("a", "agent:", "cpu:")
    assert numa_assignment_of(cluster.pods()["whole"]) is None
    cluster.create(topology("a", 4))
    assert cluster.until_bound("db") == "a"


def test_a_pod_goes_to_a_node_of_its_system(cluster, start):
    cluster.create(node("win", 2, {"kubernetes.io/os": "windows"}), node("tux", 64))
    windows, linux = {"name": "windows"}, {"name": "linux"}
    cluster.create(pod("iis", os=windows), pod("large", 4, os=windows), pod("web", os=linux))
    start()
    iis, large, web = cluster.until_decided("iis", "large", "web")
    assert (iis, web) == ("win", "tux")
    assert "another system" in large


def test_reclaimed_pods_keep_to_the_headroom_and_to_the_kubelets_books(cluster, start):
    def batch(name, request, uses):
        return pod(name, request, annotations={"corelot/qos": "reclaimed", "corelot/cpu": uses})

    cluster.create(
        node("a", 4), topology("a", 4, headroom_millicores=2000), pod("web", 3, nodeName="a")
    )
    cluster.create(batch("fits", 0, "2"), batch("hungry", 0, "2500m"), batch("requesting", 2, "0"))
    start()
    fits, hungry, requesting = cluster.until_decided("fits", "hungry", "requesting")
    assert (fits, hungry[:9]) == ("a", "headroom:")
    assert "allocatable millicores" in requesting


def test_what_is_odd_about_a_pod_does_not_hide_it(cluster, start, cli):
    slip, owned = pod("slip", 2, nodeName="a"), pod("owned", 2, nodeName="a")
    slip["spec"]["containers"][0]["resources"]["limits"] = {"cpu": "1Gi"}
    owner = {"apiVersion": "v1", "kind": "Thing", "name": "a\tb", "uid": "1"}
    owned["metadata"]["ownerReferences"] = [owner]
    cluster.create(node("a", 5), slip, owned, pod("two", 2), pod("one", 1), pod("vast", "1E"))
    cluster.create(pod("licensed", 0, annotations={"corelot/resources": "{licence: 1}"}))
    cluster.create(pod("pushy", 0, annotations={"corelot/priority": "9"}))
    cluster.create(pod("greedy", 0, annotations={"corelot/qos": "dedicated", "corelot/cpu": "1"}))
    start()
    assert "request that under `resources`" in cluster.until_decided("greedy")[0]
    found = cluster.until_decided("one", "two", "vast", "licensed", "pushy")
    assert [each.partition(":")[0] for each in found] == [
        "a",
        "cpu",
        "cpu",
        "unsupported",
        "unsupported",
    ]
    assert "3 pods bound" in cli("status", "--cluster", "--kubeconfig", cluster.kubeconfig).out


def test_a_guaranteed_pod_follows_its_volume_to_a_node_without_an_agent(cluster, start):
    here = {"required": constraints.needing([("kubernetes.io/hostname", "In", "plain")])}
    text = json.dumps(constraints.storage(nodeAffinity=here)).replace("ns@", "default")
    cluster.create(node("a"), topology("a", 8), node("plain"), *json.loads(text.replace("@", "")))
    cluster.create(pod("db", 2, guaranteed=True, volumes=constraints.DATA))
    start()
    assert cluster.until_decided("db") == ["plain"]


def test_a_broken_webhook_holds_up_only_its_own_pods(cluster, start):
    hook = _BROKEN_HOOK.replace("PORT", str(free_port()))
    cluster.kubectl("apply", "-f", "-", text=hook)
    cluster.create(node("a", 30), *(pod(f"barred{n}") for n in range(30)))
    eventually(lambda: is_barred(cluster, "barred0"))
    start()
    assert "failed calling webhook" in cluster.until_decided("barred0")[0]
    cluster.create(pod("next"))
    assert cluster.until_bound("next") == "a"
    cluster.kubectl("delete", "-f", "-", text=hook)


_BROKEN_HOOK = """
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: broken}
webhooks:
  - name: broken.example.com
    clientConfig: {url: "https://127.0.0.1:PORT"}
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding]}]
    matchConditions: [{name: some, expression: "request.name.startsWith('barred')"}]
    sideEffects: None
    admissionReviewVersions: [v1]
"""


def is_barred(cluster, name):
    binding = {"metadata": {"name": name}, "target": {"name": "a"}}
    try:
        cluster.request("POST", f"{PODS}/{name}/binding?dryRun=All", binding)
    except RefusedError:
        return True
    return False


def test_odd_and_huge_pods_do_not_break_the_watch(cluster, start):
    cluster.create(node("a"), pod("first"))
    scheduler = start()
    cluster.until_bound("first")
    huge = pod("huge", annotations={"note": "a\u0085b\u2028c"})
    huge["spec"]["containers"][0]["args"] = ["x" * 1_200_000]
    cluster.create(huge)
    cluster.create(pod("after"))
    assert cluster.until_decided("huge", "after") == ["a", "a"]
    assert scheduler.log().count("\n") == 3


def test_a_leader_that_is_killed_in_mid_batch_is_followed(cluster, start):
    cluster.create(*(node(f"n{n}") for n in range(60)), *(pod(f"p{n}") for n in range(500)))
    leader = start("--lease", "2s")
    eventually(lambda: cluster.get(f"{PODS}?limit=1&fieldSelector=spec.nodeName!=")["items"])
    leader.kill()
    assert 0 < cluster.load().total() < 480
    start("--lease", "2s"), start("--lease", "2s")
    eventually(
        lambda: sum(bool(node_of(p) or refusal_of(p)) for p in cluster.pods().values()) == 500
    )
    assert list(cluster.load().values()) == [8] * 60


def test_a_leader_that_wakes_after_its_term_binds_nothing(cluster, start):
    cluster.create(node("a", 3), pod("first"))
    old = start("--lease", "2s")
    cluster.until_bound("first")
    old.send_signal(signal.SIGSTOP)
    cluster.create(*(pod(f"p{n}") for n in range(4)))
    known = {name: each["metadata"]["resourceVersion"] for name, each in cluster.pods().items()}
    start("--lease", "2s")
    cluster.until_decided(*(f"p{n}" for n in range(4)))
    for name in (f"p{n}" for n in range(4)):  # So a bind that is still on its way would fail.
        assert "scheduler.corelot/takeover" in cluster.pods()[name]["metadata"]["annotations"]
        late = {"metadata": {"name": name, "resourceVersion": known[name]}, "target": {"name": "a"}}
        with pytest.raises(RefusedError, match="409"):
            cluster.request("POST", f"{PODS}/{name}/binding", late)
    old.send_signal(signal.SIGCONT)
    eventually(lambda: "no longer leading" in old.log())
    assert cluster.load() == {"a": 3}


def test_what_went_while_the_watch_expired_is_missed_and_the_server_may_restart(cluster, start):
    cluster.create(node("a", 2), pod("old", 2))
    scheduler = start("--lease", "5m")
    cluster.until_bound("old")
    scheduler.send_signal(signal.SIGSTOP)
    for _ in range(2):  # The second start forgets the history that the first was told.
        cluster.stop("kube-apiserver")
        cluster.start_server()
        cluster.remove(f"{PODS}/old")
    cluster.create(pod("new", 2))
    scheduler.send_signal(signal.SIGCONT)
    assert cluster.until_bound("new") == "a"
    assert "too old resource version" in scheduler.log()


def test_pods_and_nodes_may_go_during_a_round(cluster, start):
    cluster.create(*(node(f"n{n}") for n in range(60)), *(pod(f"p{n}") for n in range(400)))
    start()
    eventually(lambda: cluster.get(f"{PODS}?limit=1&fieldSelector=spec.nodeName!=")["items"])
    gone = [f"{NODES}/n{n}" for n in range(50, 60)] + [f"{PODS}/p{n}" for n in range(300, 400)]
    cluster.each(cluster.remove, gone)
    assert eventually(cluster.load, lambda load: load.total() == 300).most_common(1)[0][1] <= 8


def test_a_bind_that_is_refused_gives_its_room_back_and_is_tried_again(cluster, start):
    cluster.kubectl("apply", "-f", "-", text=_NO_BINDS)
    cluster.create(
        node("a", 2), pod("barred", 2, priorityClassName="system-cluster-critical"), pod("next", 2)
    )
    eventually(lambda: is_barred(cluster, "barred"))
    start()
    assert cluster.until_bound("next") == "a"
    cluster.kubectl("delete", "-f", "-", text=_NO_BINDS)
    cluster.remove(f"{PODS}/next")
    assert cluster.until_bound("barred") == "a"


_NO_BINDS = """
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: no-binds}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding]}
  validations: [{expression: "object.metadata.name != 'barred'"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: no-binds}
spec: {policyName: no-binds, validationActions: [Deny]}
"""

_INSTANCES = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: virtualmachineinstances.kubevirt.io}
spec:
  group: kubevirt.io
  scope: Namespaced
  names: {kind: VirtualMachineInstance, plural: virtualmachineinstances}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def test_rate_labels_follow_the_vms_and_a_broken_one_stops_nothing(cluster, start):
    def host(name, hz, scalable="false", **more):
        timer = {
            f"cpu-timer.node.kubevirt.io/tsc-{k}": v
            for k, v in (("frequency", str(hz)), ("scalable", scalable))
        }
        return node(name, labels={**timer, **more})

    def instance(name, hz):
        status = {"topologyHints": {"tscFrequency": hz}}
        return {
            "apiVersion": "kubevirt.io/v1",
            "kind": "VirtualMachineInstance",
            "metadata": {"name": name},
            "status": status,
        }

    def rates():
        labels = (each["metadata"]["labels"] for each in cluster.get(NODES)["items"])
        return [
            sorted(int(key.removeprefix(GIVES)) for key in each if key.startswith(GIVES))
            for each in labels
        ]

    cluster.kubectl("apply", "-f", "-", text=_INSTANCES)
    cluster.kubectl("wait", "--for=condition=established", "-f", "-", text=_INSTANCES)
    slow, vm, fast = 2_000_000_000, 2_399_999_000, 2_400_000_000
    cluster.create(host("a", fast), host("b", slow, "true", **{f"{GIVES}{vm}": "true"}))
    cluster.create(instance("vm", vm), instance("broken", "soon"))
    start("--tsc-labels")
    eventually(rates, lambda seen: seen == [[vm, fast], [slow]])
    cluster.remove("/apis/kubevirt.io/v1/namespaces/default/virtualmachineinstances")
    eventually(rates, lambda seen: seen == [[fast], [slow]])


def test_plan_and_status_read_the_cluster_and_write_nothing(cluster, start, cli):
    cluster.create(
        node("a", 16), topology("a", 8, 8), bound_to_numa("db", 6), bound_to_numa("wide", 7)
    )
    cluster.create(bound_to_numa("late", 3))
    scheduler = start()
    cluster.until_decided("db", "wide", "late")
    eventually(lambda: all(events_of(cluster, name) for name in ("db", "wide", "late")))
    scheduler.kill()
    pods, live = cluster.pods(), ("--cluster", "--kubeconfig", cluster.kubeconfig)
    status = json.loads(cli("status", *live, "--json").out)
    assert {name: entry["numa"] for name, entry in status["placed"].items()} == {
        name: next(iter(numa_assignment_of(each))) for name, each in pods.items() if node_of(each)
    }
    assert [entry["reason"] for entry in status["unplaced"].values()] in (["numa"], ["cpu"])
    assert "1 node, 1 with an enforcing agent; 2 pods bound, 1 waiting" in cli("status", *live).out
    more = {"nodes": [{"name": "new", "machine": "cores=16"}]}
    planned = json.loads(cli("plan", *live, more, "--json", status=1).out)
    assert planned["placed"].keys() == pods.keys()
    assert all("corelot-scheduler" in name for name in planned["unplaced"])  # Its Deployment.
    assert cluster.pods() == pods

    limited = "--cluster", "--kubeconfig", cluster.kubeconfig_of("kube-system", "corelot-scheduler")
    assert "you may not list them: Deployment" in cli("plan", *limited, status=1).err


def test_gangs_and_evictions_work_under_its_own_rights(cluster, start):
    cluster.create(node("a", memory="8Gi"), topology("a", 8), batch("spark", "7Gi", nodeName="a"))
    start()
    cluster.create(pod("one"))
    cluster.until_bound("one")
    cluster.create(pod("two"))
    eventually(lambda: "Preempted" in events_of(cluster, "spark"))
    cluster.remove(f"{PODS}/spark")
    assert cluster.until_bound("two") == "a"
    cluster.create(*gang(3, 1, 3))
    assert [cluster.until_bound(f"mpi{number}") for number in range(3)] == ["a"] * 3
