"""A control plane with corelot's manifests applied, and schedulers that run under their RBAC."""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from corelot.formats.kubernetes.index import Kind, path_of
from corelot.kube.manifests.extender import scheduler_config
from tests.lab.control_plane import ControlPlane, RefusedError
from tests.support.api_server import NAMESPACED, collection_of
from tests.support.live import eventually

PODS, NODES = "/api/v1/namespaces/default/pods", "/api/v1/nodes"
AT_ONCE = {"gracePeriodSeconds": 0}


class Cluster(ControlPlane):
    def install(self, *flags):
        command = [sys.executable, "-m", "corelot", "kube", "manifests", *flags]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        self.kubectl("apply", "-f", "-", text=printed)
        if "topology" in flags:
            eventually(lambda: self._answers(path_of(Kind.TOPOLOGY)))

    def start_scheduler(self, *flags):
        return self._start("scheduler", *flags)

    def start_extender(self, port):
        process = self._start("extender", "--listen", str(port))
        eventually(lambda: "extends kube-scheduler" in process.log())
        return process

    def start_extended_scheduler(self, port, **changes):
        """Start kube-scheduler with the configuration that the manifests have."""
        kubeconfig = self.kubeconfig_with(self._token + "s", "kube-scheduler")
        connection = {"kubeconfig": str(kubeconfig), "qps": 10_000, "burst": 10_000}
        config = scheduler_config(f"127.0.0.1:{port}") | {"clientConnection": connection}
        config["extenders"][0] |= changes
        (file := self.folder / "kube-scheduler.json").write_text(json.dumps(config))
        return self.start_kube_scheduler("--config", file)

    def _start(self, component, *flags):
        kubeconfig = self.kubeconfig_of("kube-system", f"corelot-{component}")
        log = self.folder / f"corelot-{len(list(self.folder.glob('corelot-*.log')))}.log"
        command = [sys.executable, "-m", "corelot", "kube", component, "--kubeconfig", kubeconfig]
        with log.open("w") as output:
            process = subprocess.Popen([*command, *flags], stderr=output)
        self.callback(process.wait)
        self.callback(process.kill)
        process.log = log.read_text
        return process

    def create(self, *objects):
        """They are made in no order."""

        def post(each):
            collection = collection_of(each)
            if each["kind"] in NAMESPACED:
                prefix, _, plural = collection.rpartition("/")
                collection = (
                    f"{prefix}/namespaces/{each['metadata'].get('namespace', 'default')}/{plural}"
                )
            ending = each["metadata"].pop("deletionTimestamp", None)
            self.request("POST", collection, each)
            if ending:
                self.request("DELETE", f"{collection}/{each['metadata']['name']}")

        self.each(post, objects)

    def each(self, action, subjects):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(action, subjects))

    def remove(self, path):
        try:
            self.request("DELETE", path, AT_ONCE)
        except RefusedError as error:
            assert error.status == 404, error  # noqa: PT017

    def pods(self):
        return {each["metadata"]["name"]: each for each in self.get(PODS)["items"]}

    def load(self):
        """Count the bound pods of each node."""
        return Counter(filter(None, map(node_of, self.pods().values())))

    def until_decided(self, *names):
        """Return the node of each pod, or else the message of its condition."""

        def look():
            pods = self.pods()
            return [node_of(pods[name]) or refusal_of(pods[name]) for name in names]

        return eventually(look, all)

    def until_bound(self, name):
        return eventually(lambda: node_of(self.get(f"{PODS}/{name}")))


def node_of(pod):
    return pod["spec"].get("nodeName")


def refusal_of(pod):
    conditions = pod["status"].get("conditions", ())
    return next((c["message"] for c in conditions if c.get("reason") == "Unschedulable"), None)


def numa_assignment_of(pod):
    text = pod["metadata"].get("annotations", {}).get("scheduler.corelot/promise")
    return text and json.loads(text)["numa"]


def node(name, cpu=8, labels=None, memory="256Gi"):
    has = {"cpu": str(cpu), "memory": memory, "pods": "110"}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": metadata,
        "status": {"capacity": has, "allocatable": has},
    }


def pod(name, cpu=1, *, guaranteed=False, scheduler="corelot", annotations=None, **spec):
    resources = {"limits" if guaranteed else "requests": {"cpu": str(cpu), "memory": "1Gi"}}
    containers = [{"name": "app", "image": "app", "resources": resources}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"schedulerName": scheduler, "containers": containers, **spec},
    }


def bound_to_numa(name, cpu, **keys):
    return pod(name, cpu, guaranteed=True, annotations={"corelot/numa": "bind"}, **keys)


def topology(name, *cpus, **attributes):
    """What an agent would publish, for NUMA nodes with so many CPUs."""
    stated = {
        f"corelot/{key.replace('_', '-')}": str(v)
        for key, v in {"agent": "enforcing", **attributes}.items()
    }
    return {
        "apiVersion": "topology.node.k8s.io/v1alpha2",
        "kind": "NodeResourceTopology",
        "metadata": {"name": name},
        "attributes": [{"name": key, "value": value} for key, value in stated.items()],
        "zones": [
            {
                "name": f"node-{number}",
                "type": "Node",
                "resources": [
                    {
                        "name": "cpu",
                        **dict.fromkeys(("capacity", "allocatable", "available"), str(count)),
                    }
                ],
            }
            for number, count in enumerate(cpus)
        ],
    }


def batch(name, memory, **spec):
    value = pod(name, 0, annotations={"corelot/qos": "reclaimed"}, **spec)
    value["spec"]["containers"][0]["resources"]["requests"]["memory"] = memory
    value["metadata"]["labels"] = {"app": "batch"}
    return value


def budget(allowed):
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "batch"},
        "spec": {"selector": {"matchLabels": {"app": "batch"}}},
        "status": {"disruptionsAllowed": allowed},
    }


def gang(size, cpu, count):
    annotations = {"scheduler.corelot/gang-size": str(size), "scheduling.k8s.io/group-name": "mpi"}
    return [pod(f"mpi{number}", cpu, annotations=annotations) for number in range(count)]
