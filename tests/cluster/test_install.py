"""Build the image, apply the printed manifests, run a StatefulSet, and delete the manifests."""

import json
import re
import shutil
import subprocess
import sys
import time

import pytest

from corelot.formats.kubernetes.scheduler_contract import PINNED
from corelot.model.cpuset import CpuSet
from tests.cluster.guest_node import NAME, SCRIPTS, GuestNode
from tests.lab.control_plane import free_port
from tests.lab.kube_cluster import PODS, Cluster, numa_assignment_of
from tests.lab.machine import NODES, RESERVED
from tests.support.needs import need
from tests.support.pods import container

pytestmark = pytest.mark.timeout(1500)

ALL = NODES[0] | NODES[1]
STORAGE = f"""
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {{name: local}}
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolume
metadata: {{name: disk}}
spec:
  storageClassName: local
  accessModes: [ReadWriteOnce]
  capacity: {{storage: 1Gi}}
  hostPath: {{path: /run/disk, type: DirectoryOrCreate}}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions: [{{key: kubernetes.io/hostname, operator: In, values: [{NAME}]}}]
"""


def stateful_set():
    command = ["sh", "-c", "grep _allowed_list /proc/self/status; exec sleep 9999"]
    app = container(
        "app", 2, command=command, volumeMounts=[{"name": "data", "mountPath": "/data"}]
    )
    metadata = {"labels": {"app": "db"}, "annotations": {"corelot/numa": "single"}}
    claim = {
        "storageClassName": "local",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    }
    spec = {
        "selector": {"matchLabels": metadata["labels"]},
        "template": {
            "metadata": metadata,
            "spec": {"containers": [app, container("exporter", "100m", command=command)]},
        },
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": "db"},
        "spec": spec,
    }


def test_a_stateful_set_is_pinned_from_the_start_and_unpinned_by_uninstalling(tmp_path):
    need(shutil.which("buildah") and shutil.which("mmdebstrap"), "needs buildah and mmdebstrap")
    subprocess.run(["bash", SCRIPTS / "image.sh", "build", tmp_path / "image.tar"], check=True)
    command = [
        sys.executable,
        "-m",
        "corelot",
        "kube",
        "manifests",
        "--image=localhost/corelot:test",
    ]
    manifests = subprocess.check_output([*command, "--crds=topology"], text=True)
    with Cluster(with_controllers=True) as cluster, GuestNode(cluster, "cgroupfs", "forky") as node:

        def until(look):
            deadline = time.monotonic() + 400
            while not (seen := look()):
                assert time.monotonic() < deadline, cluster.kubectl(
                    "describe", "pods", "-A"
                ) + node.run("tail /var/log/pods/*/*/*.log")
                time.sleep(2)
            return seen

        def pinned():
            listed = cluster.pods().get("db-0", {"status": {}})["status"].get("conditions", ())
            return [
                each["message"]
                for each in listed
                if (each["type"], each["status"]) == (PINNED, "True")
            ]

        def at_first(part):
            log = until(
                lambda: node.run(
                    f"grep -h Mems -B1 /var/log/pods/*db-0*/{part}/0.log", check=False
                ).partition("Cpus")[2]
            )
            return [*map(CpuSet.parse, re.findall(r"_allowed_list:\s*(\S+)", log))]

        def cgroup(file):
            key = cluster.get(f"{PODS}/db-0")["status"]["containerStatuses"][0][
                "containerID"
            ].rpartition("/")[2]
            return node.run(f"cat /sys/fs/cgroup/kubepods/*/{key}/{file}")

        def agents():
            return cluster.kubectl(
                "get", "pods", "-A", "-o=name", "-l=app.kubernetes.io/component=agent"
            )

        node.run(f"ctr --namespace k8s.io images import {tmp_path}/image.tar")
        cluster.kubectl("apply", "-f", "-", text=manifests + "---" + STORAGE)
        # One emulated CPU would be slow to start these too.
        cluster.kubectl("scale", "-n=kube-system", "deployment/corelot-scheduler", "--replicas=0")
        cluster.start_extender(port := free_port())
        cluster.start_extended_scheduler(port)
        cluster.kubectl("apply", "-f", "-", text=json.dumps(stateful_set()))

        [message] = until(pinned)
        (cpus, mems), (sidecar, _) = at_first("app"), at_first("exporter")
        assert message == f"It has CPU {cpus} on NUMA node {mems}"
        assert [*numa_assignment_of(cluster.pods()["db-0"])] == [str(mems)]
        assert (len(cpus), sidecar) == (2, NODES[mems.first] - RESERVED - cpus)

        old = agents()
        cluster.kubectl("rollout", "restart", "-n=kube-system", "daemonset/corelot-agent")
        until(lambda: agents() not in ("", old))
        assert cgroup("cpuset.cpus") == str(cpus)
        cluster.kubectl("rollout", "status", "-n=kube-system", "daemonset/corelot-agent")

        cluster.kubectl("delete", "-f", "-", text=manifests)
        until(lambda: not agents())
        assert [
            cgroup(file) for file in ("cpuset.cpus", "cpuset.mems", "cpu.max", "../cpu.max")
        ] == [str(ALL), "0-1", "200000 100000", "210000 100000"]
