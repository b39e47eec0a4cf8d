"""The power settings of some files, checked against this machine before an agent sees them."""

import socket

from corelot.agent.home import Home
from corelot.agent.state.instance import FINISHED
from corelot.agent.store.open_or_recover import inspect_state_files
from corelot.allocate.allocatable import Allocatable
from corelot.allocate.power.admission import impossibility
from corelot.cli.output import complain
from corelot.formats.config.inputs import Inputs
from corelot.formats.config.power_inputs import PowerInputs
from corelot.formats.kubernetes.fields import Notes
from corelot.formats.kubernetes.index import POWER_API, POWER_KINDS, list_objects
from corelot.formats.kubernetes.power_objects import read_power_objects
from corelot.model.errors import InputError
from corelot.model.topology import Topology

_ONLY_FOR_PLAN = f"Kubernetes objects are only for `corelot plan`, except those of {POWER_API}"


def check_power(inputs: Inputs, topology: Topology) -> None:
    """The agent checks again, but it knows neither files nor lines."""
    notes = Notes()
    objects, skipped = list_objects(inputs.objects, notes)
    for each in objects:
        if each.key.kind not in POWER_KINDS:
            raise each.error(_ONLY_FOR_PLAN, "apiVersion")
    for each in skipped:
        raise InputError(f"corelot cannot apply a {each.key.kind}; {_ONLY_FOR_PLAN}")
    power = PowerInputs(inputs, list(read_power_objects(objects, notes)))
    stored = inspect_state_files(Home.from_environment()).stored
    earlier = stored.header.settings
    settings = inputs.settings if "agent" in inputs.sections else earlier
    power.add_earlier(earlier.power_objects)
    power.check_names()
    [here] = power.with_objects([settings.as_node(socket.gethostname(), topology)], ())
    allocatable = Allocatable.of(topology, here.node_config)
    power.check_node(here.name, allocatable)
    for workload, origin in inputs.workloads:
        if workload.request.power and (cause := impossibility(allocatable, workload.request.power)):
            raise origin.error(cause, "power")
    staying = {
        name: each.wanted.request.power
        for name, each in stored.instances.items()
        if each.wanted.request.power and each.phase not in FINISHED
        if each.workload.name not in inputs.entries
    }
    power.check_stored(here.name, allocatable, staying)
    for note in (*notes.lines(), *power.notes):
        complain(note)
    inputs.power_objects = power.written
