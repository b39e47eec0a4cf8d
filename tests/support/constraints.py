"""Small clusters, each with one pod to place, for every hard constraint of Kubernetes.

Nodes a and b are in zone 1, c is in zone 2, and d is in none. `@` stands for the case's own name,
so that all cases can share a server without meeting.
"""

import json
import random
from typing import NamedTuple

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
NODES = {
    "a": {"zone@": "1", "size@": "4"},
    "b": {"zone@": "1", "size@": "8"},
    "c": {"zone@": "2"},
    "d": {},
}
ZONE, HOST = "zone@", "host@"


class Case(NamedTuple):
    pod: dict
    fits: str | None
    others: tuple = ()
    """Bound pods and further objects."""
    nodes: tuple = ()
    """Pairs of a node and its spec."""


def pod(app=None, on=None, namespace="ns@", cpu=None, ports=(), ending=False, **spec):
    container = {"name": "app", "image": "app", "ports": list(ports)}
    container["resources"] = {"requests": {"cpu": cpu} if cpu else {}}
    metadata = {"namespace": namespace, "labels": {"app@": app} if app else {}}
    if ending:  # The tests delete it, with a grace period.
        metadata["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    spec = {"containers": [container], **({"nodeName": f"{on}@"} if on else {}), **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def needing(*terms):
    listed = [
        {"matchExpressions": [{"key": k, "operator": o, "values": v} for k, o, *v in t]}
        for t in terms
    ]
    return {"nodeSelectorTerms": listed}


def node_affinity(*terms):
    return {"nodeAffinity": {REQUIRED: needing(*terms)}}


def of(app, key=ZONE, **more):
    return {"labelSelector": {"matchLabels": {"app@": app}}, "topologyKey": key, **more}


def near(*terms):
    return {"podAffinity": {REQUIRED: list(terms)}}


def away(*terms):
    return {"podAntiAffinity": {REQUIRED: list(terms)}}


def spread(app, key=ZONE, **more):
    return [{"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **of(app, key, **more)}]


def port(number=80, **more):
    return [{"containerPort": number, "hostPort": number, **more}]


def init(cpu=None, **more):
    return {
        "name": f"i{cpu or 0}",
        "image": "app",
        "resources": {"requests": {"cpu": cpu or "0"}},
        **more,
    }


def taint(effect, value=""):
    return {"taints": [{"key": "gpu", "value": value, "effect": effect}]}


def storage(mode="ReadWriteOnce", labels=None, **volume):
    common = {"accessModes": [mode], "storageClassName": ""}
    claim = {**common, "volumeName": "pv@", "resources": {"requests": {"storage": "1Gi"}}}
    volume |= {
        **common,
        "capacity": {"storage": "1Gi"},
        "csi": {"driver": "d", "volumeHandle": "h@"},
    }
    bound = {
        "name": "data",
        "namespace": "ns@",
        "annotations": {"pv.kubernetes.io/bind-completed": "yes"},
    }
    return (
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": "pv@", "labels": labels},
            "spec": volume,
        },
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": bound, "spec": claim},
    )


DATA = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
SIDECAR = {"restartPolicy": "Always"}
TAINTS = (
    ("a", taint("NoSchedule", "x")),
    ("b", taint("NoExecute")),
    ("c", taint("PreferNoSchedule")),
)
BY_NAME = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["a@"]}]}
WEB_ON_A = (pod("web", "a"),)

CASES = {
    "cpu": Case(pod(cpu="2"), "bcd", (pod(on="a", cpu="2001m"), pod(on="b", cpu="2"))),
    "a terminating pod's cpu": Case(pod(cpu="2"), "bcd", (pod(on="a", cpu="3", ending=True),)),
    "no cpu on an overdrawn node": Case(pod(), "abcd", (pod(on="a", cpu="5"),)),
    "init containers": Case(
        pod(cpu="1", initContainers=[init("1", **SIDECAR), init("2"), init("500m", **SIDECAR)]),
        "bcd",
        (pod(on="a", cpu="1001m"), pod(on="b", cpu="1")),
    ),
    "selector": Case(pod(nodeSelector={ZONE: "1"}), "ab"),
    "either term": Case(
        pod(affinity=node_affinity([("size@", "Gt", "4")], [(ZONE, "In", "2")])), "bc"
    ),
    "all of a term": Case(
        pod(affinity=node_affinity([(ZONE, "Exists"), ("size@", "DoesNotExist")])), "c"
    ),
    "NotIn, absent": Case(pod(affinity=node_affinity([(ZONE, "NotIn", "1")])), "cd"),
    "empty term": Case(pod(affinity=node_affinity([])), ""),
    "field": Case(
        pod(affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [BY_NAME]}}}), "bcd"
    ),
    "taints": Case(pod(), "cd", nodes=TAINTS),
    "toleration": Case(pod(tolerations=[{"key": "gpu", "value": "x"}]), "acd", nodes=TAINTS),
    "any toleration": Case(pod(tolerations=[{"operator": "Exists"}]), "abcd", nodes=TAINTS),
    "cordon": Case(pod(), "bcd", nodes=(("a", {"unschedulable": True}),)),
    "port": Case(
        pod(ports=port(hostIP="10.0.0.1")),
        "bd",
        (
            pod(on="a", ports=port()),
            pod(on="b", ports=port(hostIP="10.0.0.2")),
            pod(on="c", ports=port(hostIP="10.0.0.1")),
            pod(on="d", ports=port(protocol="UDP")),
        ),
    ),
    "port of a sidecar": Case(
        pod(hostNetwork=True, ports=[{"containerPort": 80}]),
        "bcd",
        (
            pod(on="a", initContainers=[init(ports=port(), **SIDECAR)]),
            pod(on="b", initContainers=[init(ports=port())]),
        ),
    ),
    "spread": Case(pod("web", topologySpreadConstraints=spread("web")), "c", WEB_ON_A),
    "spread of others": Case(pod("db", topologySpreadConstraints=spread("web")), "abc", WEB_ON_A),
    "spread, terminating and foreign": Case(
        pod("web", topologySpreadConstraints=spread("web")),
        "abc",
        (pod("web", "a", ending=True), pod("web", "b", namespace="other@")),
    ),
    "minDomains": Case(
        pod("web", topologySpreadConstraints=spread("web", minDomains=3)),
        "",
        (*WEB_ON_A, pod("web", "c")),
    ),
    "spread heeds affinity": Case(
        pod("web", nodeSelector={ZONE: "1"}, topologySpreadConstraints=spread("web")),
        "ab",
        WEB_ON_A,
    ),
    "spread ignores affinity": Case(
        pod(
            "web",
            nodeSelector={ZONE: "1"},
            topologySpreadConstraints=spread("web", nodeAffinityPolicy="Ignore"),
        ),
        "",
        WEB_ON_A,
    ),
    "spread ignores taints": Case(
        pod("web", topologySpreadConstraints=spread("web")),
        "",
        WEB_ON_A,
        (("c", taint("NoSchedule")),),
    ),
    "spread heeds taints": Case(
        pod("web", topologySpreadConstraints=spread("web", nodeTaintsPolicy="Honor")),
        "ab",
        WEB_ON_A,
        (("c", taint("NoSchedule")),),
    ),
    "matchLabelKeys": Case(
        pod("web", topologySpreadConstraints=spread("", labelSelector={}, matchLabelKeys=["app@"])),
        "c",
        (*WEB_ON_A, pod("db", "c")),
    ),
    "affinity": Case(pod(affinity=near(of("web"))), "ab", WEB_ON_A),
    "the first of a group": Case(pod("web", affinity=near(of("web"))), "abc"),
    "affinity to nobody": Case(pod(affinity=near(of("web"))), ""),
    "one pod must meet all terms": Case(
        pod(affinity=near(of("web"), of("db"))), "", (*WEB_ON_A, pod("db", "a"))
    ),
    "anti-affinity": Case(pod(affinity=away(of("web"))), "cd", WEB_ON_A),
    "a bound pod repels": Case(pod("web"), "bcd", (pod(on="a", affinity=away(of("web", HOST))),)),
    "only in its namespace": Case(
        pod("web"), "abcd", (pod(on="a", namespace="other@", affinity=away(of("web"))),)
    ),
    "named namespaces": Case(
        pod(affinity=away(of("web", namespaces=["other@"]))),
        "abd",
        (*WEB_ON_A, pod("web", "c", namespace="other@")),
    ),
    "selected namespaces": Case(
        pod(affinity=near(of("web", namespaceSelector={"matchLabels": {"team": "other"}}))),
        "c",
        (*WEB_ON_A, pod("web", "c", namespace="other@")),
    ),
    "no selector": Case(pod(affinity=away({"topologyKey": ZONE})), "abcd", WEB_ON_A),
    "volume": Case(
        pod(volumes=DATA), "c", storage(nodeAffinity={"required": needing([(ZONE, "In", "2")])})
    ),
    "zone label": Case(
        pod(volumes=DATA), "cd", storage(labels={"topology.kubernetes.io/zone": "2__3"})
    ),
    "old zone label": Case(
        pod(volumes=DATA), "abd", storage(labels={"failure-domain.beta.kubernetes.io/zone": "1"})
    ),
    "ReadWriteOncePod": Case(
        pod(volumes=DATA), "", (*storage("ReadWriteOncePod"), pod(on="a", volumes=DATA))
    ),
    "ReadWriteOncePod, free": Case(pod(volumes=DATA), "abcd", storage("ReadWriteOncePod")),
    "missing claim": Case(pod(volumes=DATA), ""),
}


def random_case(seed):
    """Only the real scheduler knows the answer."""
    chance = random.Random(seed)

    def rule():
        return of(chance.choice("xy"), chance.choice([ZONE, HOST]))

    def rules(odds):
        found = (near(rule()) if chance.random() < odds else {}) | (
            away(rule()) if chance.random() < odds else {}
        )
        return {"affinity": found}

    others = [
        pod(chance.choice("xy"), chance.choice("abcd"), ending=chance.random() < 0.2, **rules(0.15))
        for _ in range(chance.randrange(6))
    ]
    keys = chance.sample([ZONE, HOST], chance.randrange(3))
    spreads = [
        s
        for key in keys
        for s in spread(
            chance.choice("xy"),
            key,
            maxSkew=chance.choice([1, 2]),
            nodeTaintsPolicy=chance.choice(["Honor", "Ignore"]),
        )
    ]
    selector = chance.choice([{}, {}, {ZONE: "1"}])
    probe = pod(
        chance.choice("xy"), nodeSelector=selector, topologySpreadConstraints=spreads, **rules(0.3)
    )
    return Case(
        probe,
        None,
        tuple(others),
        tuple((n, taint("NoSchedule")) for n in "abcd" if chance.random() < 0.15),
    )


def world(case, tag):
    """Return the objects of a case, without its pod. Each node has a resource that no other has."""
    objects = [
        {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": f"{name}@", "labels": {"team": name}},
        }
        for name in ("ns", "other")
    ]
    for name, labels in NODES.items():
        has = {"cpu": "4", "memory": "8Gi", "pods": "110", f"example.com/{name}@": "1"}
        metadata = {"name": f"{name}@", "labels": {**labels, HOST: name}}
        if ZONE in labels:
            metadata["labels"]["topology.kubernetes.io/zone"] = labels[ZONE]
        spec, status = dict(case.nodes).get(name, {}), {"capacity": has, "allocatable": has}
        objects.append(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": metadata,
                "spec": spec,
                "status": status,
            }
        )
    objects += [
        {**each, "metadata": {"name": f"p{n}", **each["metadata"]}}
        for n, each in enumerate(case.others)
    ]
    return _tagged(objects, tag)


def probe(case, tag, node, scheduler="corelot"):
    """Return the pod, such that it can go to one node only, with its own rules unchanged."""
    found = _tagged(case.pod, tag)
    found["metadata"]["name"], found["spec"]["schedulerName"] = "probe", scheduler
    found["spec"]["containers"][0]["resources"]["limits"] = {f"example.com/{node}{tag}": "1"}
    return found


def _tagged(value, tag):
    return json.loads(json.dumps(value).replace("@", tag))
