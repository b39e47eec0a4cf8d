"""The decisions of a node agent, with no API server and no runtime."""

from msgspec import json

from corelot.agent.state.after_restart import recover
from corelot.agent.store.state_store import Stored
from corelot.formats.kubernetes.pods.pod import read_served_pod
from corelot.kube.agent.container_resources import (
    Container,
    ContainerResources,
    Namespaces,
    held_by,
    wanted_resources,
)
from corelot.kube.agent.transitions import sync_pods
from corelot.kube.client.api import decode
from corelot.model.node import AgentSettings, NodeConfig
from tests.support.machines import cpus, even
from tests.support.pods import bound

NOTHING_RESERVED = AgentSettings(node_config=NodeConfig(reserved_cpus=cpus("")))


class Machine:
    """It does at once what the agent's loops and the runtime would do."""

    def __init__(self, topology=None, **config):
        settings = AgentSettings(node_config=NodeConfig(reserved_cpus=cpus(""), **config))
        self.state = recover(Stored(), settings, topology or even(), node="n", boot="boot")
        self.pods, self.running, self.namespaces, self.devices = {}, {}, Namespaces({}, {}), {}

    def bind(self, value, numa_assignment=None, uid=None):
        value["metadata"]["uid"] = uid = uid or value["metadata"]["name"]
        self.pods[uid] = read_served_pod(decode(json.encode(bound(value, "n", numa_assignment))))
        return self.settle()

    def start(self, uid, name="app", quota=0, shares=1024, opts_out=False):
        made = Container(
            f"{uid}/{name}", name, uid, uid, "", "", ContainerResources(shares=shares, quota=quota)
        )
        made.opts_out, made.namespace = opts_out, "default"
        self.running.setdefault(uid, []).append(made)
        self.settle()
        return made

    def stop(self, made):
        self.running[made.pod].remove(made)
        self.running = {uid: left for uid, left in self.running.items() if left}
        self.settle()

    def settle(self):
        held = {uid: held_by(each) for uid, each in self.running.items()}
        self.state = sync_pods(self.state, self.pods, held, self.namespaces, self.devices)
        wanted = wanted_resources(self.state, self.pods, self.running, self.namespaces)
        for each in (each for listed in self.running.values() for each in listed):
            each.resources = wanted.get(each.id, each.resources).over(each.resources)
        return self

    def held(self, name):
        return self.state.node_state.allocations[f"default/{name}"].cpus

    def message(self, name):
        return self.state.instances[f"default/{name}"].message
