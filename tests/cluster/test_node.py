"""A pod's way through our scheduler, a real kubelet and containerd, and our agent.

The agent runs in the pod that its DaemonSet describes, under the rights that it ships with, and
with this machine's Python mounted. The tests build on each other.
"""

import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from corelot.kube.manifests.agent import agent_objects
from corelot.kube.manifests.crds import FOREIGN, foreign_crds
from corelot.model.cpuset import CpuSet
from tests.cluster.guest_node import NAME, GuestNode
from tests.lab.control_plane import ControlPlane, RefusedError
from tests.lab.machine import ISOLATED, NODES, RESERVED
from tests.support.needs import REPOSITORY
from tests.support.pods import IMAGE, bound, container, pod, sidecar

ACCOUNT = "corelot-agent"

pytestmark = pytest.mark.timeout(900)

ORDINARY = NODES[0] | NODES[1]
PODS = "/api/v1/namespaces/default/pods"
TOPOLOGY = f"/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies/{NAME}"
REPORT = "grep _allowed_list /proc/self/status"
CLOCK = "/sys/devices/system/cpu/cpu{}/cpufreq/scaling_min_freq"
PAGE = """
import socket, sys, time
server = socket.create_server(("", 9777))
while True:
    try:
        with server.accept()[0] as client:
            client.recv(4096)
            slow = int(open(sys.argv[1]).read().split()[1]) // 2000
            fast = int(time.monotonic() * 1000)
            page = 't_bucket{le="0.002"} %d\\nt_bucket{le="+Inf"} %d\\n' % (fast, fast + slow)
            client.sendall(("HTTP/1.0 200 OK\\r\\n\\r\\n" + page).encode())
    except ConnectionError:
        pass
"""


class Cluster:
    def __init__(self, plane, node):
        self.plane, self.node = plane, node
        self.every_cpu = ORDINARY | ISOLATED if node.driver == "systemd" else ORDINARY

    def until(self, look, accept=bool):
        """Looking takes the guest's one real CPU from what is awaited, so it is not done often."""
        deadline = time.monotonic() + 150
        while not accept(seen := look()):
            assert time.monotonic() < deadline, f"still {seen!r}\n{self.logs()}"
            time.sleep(1)
        return seen

    def logs(self):
        files = "/run/node/containerd.log /var/log/pods/*agent*/*/*.log"
        return self.node.run(f"tail -n 15 {files} | cut -c -300", check=False)

    def apply(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.plane.kubectl("apply", "-f", "-", text=json.dumps(listed))

    def create(self, value, script="exec sleep 9999"):
        """Each container first prints its CPUs and memory nodes."""
        spec = value["spec"]
        spec["hostNetwork"] = True
        spec.setdefault("terminationGracePeriodSeconds", 1)
        for each in (*spec["initContainers"], *spec["containers"]):
            lasts = each in spec["containers"] or "restartPolicy" in each
            each["command"] = ["sh", "-c", f"{REPORT}; {script if lasts else 'true'}"]
        self.plane.request("POST", PODS, value)

    def start(self, value, **how):
        self.create(value, **how)
        name = value["metadata"]["name"]
        self.until(lambda: self.get(name)["status"], lambda status: status["phase"] == "Running")

    def get(self, name):
        return self.plane.get(f"{PODS}/{name}")

    def delete(self, *names):
        self.plane.kubectl("delete", "pods", "--timeout=300s", *names)

    def at_first(self, name, part="app"):
        log = self.until(lambda: self.node.run(f"cat /var/log/pods/default_{name}_*/{part}/0.log"))
        return tuple(map(CpuSet.parse, re.findall(r"_allowed_list:\s*(\S+)", log)))

    def knob(self, name, file, part="app"):
        """With no part, read the cgroup of the whole pod."""
        status = self.get(name)["status"]
        listed = status["containerStatuses"] + status.get("initContainerStatuses", [])
        statuses = {each["name"]: each for each in listed}
        key = statuses[part or "app"]["containerID"].rpartition("/")[2]
        top = "/sys/fs/cgroup/kubepods" + ".slice" * (self.node.driver == "systemd")
        path = f"{top}/{{,*/}}*/*{key}*/{'' if part else '../'}{file}"
        return self.node.run(f"shopt -s nullglob; cat {path}")

    def pod_cgroup(self, name):
        uid = self.get(name)["metadata"]["uid"].replace("-", "?")
        return self.node.run(f"find /sys/fs/cgroup -name '*pod{uid}*'")

    def cpus(self, name, part="app"):
        return CpuSet.parse(self.knob(name, "cpuset.cpus.effective", part))

    def status(self):
        return json.loads(self.node.corelot("status", "--json"))

    def is_enforcing(self):
        try:
            return "enforcing" in json.dumps(self.plane.get(TOPOLOGY)["attributes"])
        except RefusedError:
            return False

    def install(self):
        objects = agent_objects(
            namespace="default", image=IMAGE, node_selector={}, namespace_selector={}, observe=False
        )
        self.apply(*foreign_crds(FOREIGN), *objects)
        # No controller runs here, so the DaemonSet's pod is made by hand.
        spec = objects[-1]["spec"]["template"]["spec"] | {"nodeName": NAME, "hostNetwork": True}
        [agent] = spec["containers"]
        agent["command"] = [sys.executable, "-m", "corelot"]
        agent["args"] += ["--kubeconfig", "/run/agent/kubeconfig"]
        del agent["lifecycle"]
        python = sys.prefix, sys.base_prefix, REPOSITORY, "/usr", "/lib", "/lib64", "/run/agent"
        for number, path in enumerate(dict.fromkeys(map(Path, python))):
            spec["volumes"].append({"name": f"v{number}", "hostPath": {"path": str(path)}})
            agent["volumeMounts"].append({"name": f"v{number}", "mountPath": str(path)})
        # The kubelet holds the pod back until this folder is there.
        spec["volumes"][-1]["hostPath"]["type"] = "Directory"
        self.plane.request("POST", PODS, {"metadata": {"name": "agent"}, "spec": spec})
        kubeconfig = self.plane.kubeconfig_of("default", ACCOUNT, bound_to="agent")
        self.node.put_kubeconfig(kubeconfig, "/run/new/kubeconfig")
        self.node.run("mv /run/new /run/agent")


@pytest.fixture(scope="module", params=["cgroupfs-trixie", "systemd-forky"])
def cluster(request):
    with ControlPlane() as plane, GuestNode(plane, *request.param.split("-")) as node:
        made = Cluster(plane, node)
        node.run(f"/run/lab/busybox insmod {node.modules}/fakefreq.ko active=1")
        made.until(lambda: plane.get("/api/v1/nodes")["items"])
        node.run("ln -sf /usr/share/zoneinfo/Asia/Tokyo /etc/localtime")
        made.install()
        command = [sys.executable, "-m", "corelot", "kube", "scheduler"]
        with subprocess.Popen([*command, "--kubeconfig", plane.kubeconfig]) as scheduler:
            try:
                made.until(made.is_enforcing)
                yield made
                assert "Traceback" not in node.run("cat /var/log/pods/*agent*/*/*.log")
            finally:
                scheduler.terminate()


def test_the_agents_pod_has_the_time_zone_of_its_node(cluster):
    pid = cluster.status()["agent"]["pid"]
    zone = f"$(tr '\\0' '\\n' </proc/{pid}/environ | grep ^TZ=)"
    in_pod = f"nsenter --mount --target {pid} /usr/bin/env {zone} /usr/bin/date +%Z"
    assert cluster.node.run(in_pod) == "JST"


def test_pods_of_any_scheduler_start_in_share(cluster):
    cluster.create(bound(pod("other", scheduler="default-scheduler"), NAME))
    cluster.start(pod("web", container("app", "200m", limit=False)))
    cluster.until(lambda: cluster.get("other")["status"]["phase"] == "Running")
    assert cluster.at_first("web")[0] == cluster.at_first("other")[0] == ORDINARY - RESERVED


def test_a_dedicated_pod_sees_exactly_its_cpus_and_node_and_the_others_move_off(cluster):
    init = container("setup", 1), sidecar("proxy", 1)
    cluster.start(pod("db", container("app", 2), init=init, numa="bind"))
    (app, mems), (proxy, _) = cluster.at_first("db"), cluster.at_first("db", "proxy")
    placed = cluster.status()["placed"]["default/db"]
    assert (len(app), len(proxy), len(mems)) == (2, 1, 1)
    assert (str(app | proxy), str(mems)) == (placed["cpus"], placed["numa"])
    assert cluster.at_first("db", "setup")[0] <= app | proxy <= NODES[mems.first]
    assert cluster.knob("db", "cpu.max") == cluster.knob("db", "cpu.max", None) == "max 100000"
    for name in ("web", "other"):
        assert cluster.cpus(name) == ORDINARY - RESERVED - app - proxy


def test_a_resize_keeps_the_cpus_that_it_had_and_no_quota(cluster):
    before = cluster.cpus("db")
    patch = json.dumps({"spec": {"containers": [container("app", 3)]}})
    cluster.plane.kubectl("patch", "pod", "db", "--subresource=resize", "-p", patch)
    cluster.until(
        lambda: (
            cluster.get("db")["status"]["containerStatuses"][0]["resources"]["requests"]["cpu"]
            == "3"
        )
    )
    after = cluster.until(lambda: cluster.cpus("db"), lambda cpus: len(cpus) == 3)
    assert before <= after
    cluster.until(lambda: cluster.knob("db", "cpu.max", None).startswith("max"))
    assert cluster.knob("db", "cpu.max").startswith("max")
    cluster.until(lambda: cluster.cpus("web").isdisjoint(after))


def test_a_reclaimed_pod_is_idle_and_pauses_without_a_cpu(cluster):
    batch = pod("batch", container("app", "100m", limit=False), qos="reclaimed")
    cluster.start(batch)
    assert (cluster.knob("batch", "cpu.weight"), cluster.knob("batch", "cpu.idle", None)) == (
        "1",
        "1",
    )
    assert cluster.cpus("batch").isdisjoint(cluster.cpus("db"))
    cluster.until(
        lambda: cluster.status()["placed"]["default/batch"].get("usage", {}).get("memory")
    )
    cluster.start(pod("hog", container("app", 5)))
    assert cluster.knob("batch", "cpu.max", None) == "1000 100000"
    cluster.delete("hog")
    cluster.until(lambda: cluster.knob("batch", "cpu.max", None) == "max 100000")
    cluster.delete("batch")


def test_a_batch_pod_that_slows_a_service_is_named_and_throttled(cluster):
    """The service's histogram is made up: its requests are slow while the job gets CPU time."""
    cluster.start(pod("job", container("app"), qos="reclaimed"), script="while :; do :; done")
    stat = f"{cluster.pod_cgroup('job')}/cpu.stat"
    page = shlex.join([sys.executable, "-ISc", PAGE, stat])
    server = cluster.node.run(f"setsid {page} >/dev/null 2>&1 & echo $!")
    latency = "{target: 2ms, metrics: 'http://localhost:9777', histogram: t}"
    cluster.start(
        pod("api", container("app", "100m", limit=False), latency=latency),
        script="while sleep 0.3; do :; done",
    )
    cluster.until(lambda: cluster.status()["placed"]["default/job"].get("throttles"))
    cluster.until(lambda: not cluster.knob("job", "cpu.max", None).startswith("max"))
    [cause] = json.loads(cluster.node.corelot("why", "default/api", "--json"))["causes"][:1]
    assert (cause["culprit"], cause["proven"]) == ("default/job", True)
    cluster.delete("api")
    cluster.until(lambda: cluster.knob("job", "cpu.max", None).startswith("max"))
    cluster.node.run(f"kill {server}")
    cluster.delete("job")


def test_a_pod_that_cannot_be_pinned_does_not_start(cluster):
    cluster.create(bound(pod("greedy", container("app", 1), numa="exclusive"), NAME))
    cause = "a pod gets no more than it requests"
    cluster.until(
        lambda: json.dumps(cluster.get("greedy")["status"]),
        lambda text: "CreateContainerError" in text,
    )
    assert cause in cluster.plane.kubectl("get", "events", "--field-selector=reason=FailedPinning")
    cluster.delete("greedy")


def test_pods_start_and_pools_move_while_another_pod_stops_slowly(cluster):
    slow = pod("slow")
    slow["spec"]["terminationGracePeriodSeconds"] = 600
    cluster.start(slow)  # As process 1, its sleep ignores TERM.
    cluster.plane.request("DELETE", f"{PODS}/slow")
    cluster.until(
        lambda: (
            "StopContainer"
            in cluster.node.run(
                "grep 'timeout 5..\\|timeout 600' /run/node/containerd.log", check=False
            )
        )
    )
    before = cluster.cpus("web")
    cluster.start(pod("quick", container("app", 1)))
    cluster.delete("quick")
    cluster.until(lambda: cluster.cpus("web") == before)
    cluster.start(pod("next"))
    assert cluster.get("slow")["status"]["phase"] == "Running"
    cluster.node.run(f"echo 1 > {cluster.pod_cgroup('slow')}/cgroup.kill")
    cluster.delete("next")
    cluster.until(lambda: "slow" not in cluster.plane.kubectl("get", "pods"))


def test_pools_move_while_many_containers_start_and_stop(cluster):
    """This is the load under which an unsolicited update deadlocks containerd."""
    names = [f"burst-{number}" for number in range(4)]
    for name in names:
        cluster.create(pod(name, container("app", 1)))
        cluster.create(pod(f"{name}-shared"))
        time.sleep(1)
    cluster.until(lambda: all(cluster.get(name)["status"]["phase"] == "Running" for name in names))
    held = [cluster.at_first(name)[0] for name in names]
    assert len(CpuSet.union(held)) == sum(map(len, held)) == 4
    rest = ORDINARY - RESERVED - cluster.cpus("db") - cluster.cpus("db", "proxy")
    cluster.until(lambda: cluster.cpus("web") == rest - CpuSet.union(held))
    cluster.delete(*names, *(f"{name}-shared" for name in names))
    cluster.until(lambda: cluster.cpus("web") == rest)
    assert "deadline exceeded" not in cluster.node.run("grep -i plugin /run/node/containerd.log")
    assert cluster.get("agent")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_new_agent_keeps_the_pins_and_repairs_what_started_while_it_was_away(cluster):
    before, pid = cluster.cpus("db"), cluster.status()["agent"]["pid"]
    cluster.node.run(f"mv /run/agent/kubeconfig /run/agent/away; kill -KILL {pid}")
    cluster.start(bound(pod("late", container("app", 2), scheduler="other"), NAME))
    assert cluster.at_first("late")[0] == cluster.every_cpu
    cluster.node.run("mv /run/agent/away /run/agent/kubeconfig")
    late = cluster.until(lambda: cluster.cpus("late"), lambda cpus: len(cpus) == 2)
    assert cluster.cpus("db") == before
    assert late.isdisjoint(before)
    cluster.until(lambda: cluster.cpus("web").isdisjoint(late))
    cluster.until(
        lambda: (
            "pod/late"
            in cluster.plane.kubectl("get", "events", "--field-selector=reason=PinnedLate")
        )
    )


def test_the_agent_goes_on_after_containerd_restarts(cluster):
    before, freed = cluster.cpus("db"), cluster.cpus("late")
    cluster.node.script("containerd")
    cluster.delete("late")
    cluster.until(lambda: freed <= cluster.cpus("web"))
    fast = container("app", 2)
    fast["resources"]["limits"]["power.intel.com/performance"] = "2"
    cluster.start(pod("fast", fast))
    cpus, _ = cluster.at_first("fast")
    assert len(cpus) == 2
    assert cluster.node.run(f"cat {CLOCK.format(cpus.first)}") == "2800000"
    assert cluster.cpus("db") == before


def test_release_restores_the_node(cluster):
    fast = cluster.cpus("fast").first
    assert "is released" in cluster.node.corelot("kube", "release")
    for name in ("db", "web", "other"):
        assert cluster.cpus(name) == cluster.every_cpu
    assert cluster.knob("db", "cpuset.mems.effective") == "0-1"
    assert cluster.knob("db", "cpu.max") == "300000 100000"
    assert cluster.knob("db", "cpu.max", None) == "400000 100000"
    assert cluster.node.run(f"cat {CLOCK.format(fast)}") == "800000"
    assert not cluster.is_enforcing()
