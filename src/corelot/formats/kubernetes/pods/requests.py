"""What a pod takes of a node, counted as the scheduler of Kubernetes counts it."""

from functools import partial
from typing import Any, NamedTuple, TypedDict

from msgspec import Struct

from corelot.formats.kubernetes.fields import memoize, required
from corelot.formats.kubernetes.resource_list import (
    CPU,
    Amounts,
    is_hugepages,
    is_memory,
    largest,
    read_amounts,
    summed,
)
from corelot.formats.text import fields
from corelot.formats.text.fields import Reader, Value, optional
from corelot.model.power import RESOURCE_PREFIX
from corelot.model.quantity import MILLI
from corelot.model.workload import MEMORY


class ContainerCpu(NamedTuple):
    """The CPU request and limit of one container, in millicores."""

    name: str
    millicores: int
    limit: int
    """Its own or else its pod's; 0 for none."""
    init: bool
    """It has ended before the next one starts, which a sidecar has not."""
    profile: str = ""
    """The power profile of which it requests as many as it requests CPUs."""

    @property
    def whole_cpus(self) -> int:
        """Those that it can have to itself."""
        return 0 if self.millicores % MILLI else self.millicores // MILLI


class PodRequests(Struct, frozen=True):
    """The requests of a pod in all, and its containers."""

    amounts: tuple[tuple[str, int], ...] = ()
    guaranteed: bool = False
    pinned_millicores: int = 0
    """What a kubelet with the static CPU policy gives it exclusively, container by container."""
    containers: tuple[ContainerCpu, ...] = ()
    """In the order in which they start."""
    main: str = ""
    """The first under `containers` in its spec."""
    cpu_limit: int = 0
    """The millicores to which the kubelet limits the whole pod; 0 for none."""
    known: bool = True
    """False for a pod in a cluster whose requests cannot be read."""
    overhead: int = 0
    """The millicores that its runtime class adds."""
    pod_level: bool = False
    """It states resources for the pod as a whole."""

    def exclusive_millicores(self, *, asked: bool) -> int:
        """Return what it gets as CPUs of its own, if it has `asked` for those or has not."""
        total = dict(self.amounts).get(CPU, 0) - self.overhead
        as_a_whole = asked or self.pod_level or not self.containers
        if not (asked or self.guaranteed):
            return 0
        if as_a_whole and total % MILLI == 0:
            return total
        lasting = peak = 0
        for each in self.containers if asked or not self.pod_level else ():
            peak = max(peak, lasting + each.whole_cpus)
            lasting += 0 if each.init else each.whole_cpus
        return peak * MILLI if lasting else 0


class _ContainerFields(TypedDict, total=False):
    name: Any
    resources: Any
    restartPolicy: Any
    allocatedResources: Any


class _ConditionFields(TypedDict, total=False):
    type: Any
    reason: Any


class _SpecFields(TypedDict, total=False):
    containers: list[_ContainerFields]
    initContainers: list[_ContainerFields]
    resources: Any
    overhead: Any


class _StatusFields(TypedDict, total=False):
    containerStatuses: list[_ContainerFields]
    initContainerStatuses: list[_ContainerFields]
    conditions: list[_ConditionFields]
    resources: Any
    allocatedResources: Any


class _PodFields(TypedDict, total=False):
    spec: _SpecFields
    status: _StatusFields


class _Resources(NamedTuple):
    requests: Amounts
    limits: Amounts

    @property
    def guaranteed(self) -> bool:
        return all(
            0 < self.limits.get(each, 0) == self.requests.get(each) for each in (CPU, MEMORY)
        )


class _Container(NamedTuple):
    name: str
    charge: Amounts
    limit: int
    guaranteed: bool
    restarts: bool


class _Status(NamedTuple):
    held: dict[str, Amounts]
    """By container, and for the whole pod: what the kubelet has granted or put into effect."""
    infeasible: bool

    def charge(self, container: str, requests: Amounts) -> Amounts:
        """While it is resized, a container needs room for both its old size and its new one."""
        if not (held := self.held.get(container)):
            return requests
        return held if self.infeasible else largest(requests, held)


_WHOLE_POD = "/"  # No container has this name.
_NO_RESOURCES = _Resources({}, {})
_NO_STATUS = _Status({}, infeasible=False)


@memoize(_PodFields)
def read_requests(pod: Value) -> PodRequests:
    """Read a pod or a template of one."""
    return _read_pod(read_amounts, pod)


@memoize(_PodFields)
def read_requests_leniently(pod: Value) -> PodRequests:
    """Also take a size such as `512m` at its word."""
    return _read_pod(partial(read_amounts, lenient=True), pod)


def is_sidecar(init_container: Value) -> bool:
    return optional(init_container, "restartPolicy", fields.text, "") == "Always"


def _read_pod(amounts: Reader[Amounts], pod: Value) -> PodRequests:
    status = optional(pod, "status", partial(_read_status, amounts), _NO_STATUS)
    return required(pod, "spec", partial(_read_spec, amounts, status), "{containers: [...]}")


def _read_spec(amounts: Reader[Amounts], status: _Status, spec: Value) -> PodRequests:
    read_containers = fields.list_of(partial(_read_container, amounts, status))
    main = required(spec, "containers", read_containers, "[{name: app, image: nginx}]")
    init = optional(spec, "initContainers", read_containers, ())
    total = _peak(main, init)
    whole_pod = optional(spec, "resources", partial(_read_resources, amounts), _NO_RESOURCES)
    overhead: Amounts = optional(spec, "overhead", amounts, {})
    if pod_level := bool(whole_pod.requests or whole_pod.limits):
        requests = _pod_level_requests(whole_pod, total)
        guaranteed, pinned = _Resources({**total, **requests}, whole_pod.limits).guaranteed, 0
        charged = status.charge(_WHOLE_POD, requests)
        total = {**total, **{name: charged.get(name, each) for name, each in requests.items()}}
    else:
        guaranteed = all(each.guaranteed for each in main + init)
        lasting = [*main, *(each for each in init if each.restarts)]
        sizes = [each.charge.get(CPU, 0) for each in lasting if guaranteed]
        pinned = sum(size for size in sizes if size % MILLI == 0)
    limit = whole_pod.limits.get(CPU, 0)
    ordered = [*((each, not each.restarts) for each in init), *((each, False) for each in main)]
    containers = tuple(
        ContainerCpu(
            each.name, each.charge.get(CPU, 0), each.limit or limit, ends, profile_in(each.charge)
        )
        for each, ends in ordered
    )
    if not limit and all(each.limit for each in main + init):
        limit = _peak(_at_limits(main), _at_limits(init)).get(CPU, 0)
    return PodRequests(
        tuple(sorted(summed(total, overhead).items())),
        guaranteed,
        pinned,
        containers,
        main=main[0].name if main else "",
        cpu_limit=limit and limit + overhead.get(CPU, 0),
        overhead=overhead.get(CPU, 0),
        pod_level=pod_level,
    )


def profile_in(amounts: Amounts) -> str:
    """As in Intel's Power Manager, it takes one profile, in the amount of the CPUs."""
    asked = [name for name in amounts if name.startswith(RESOURCE_PREFIX)]
    matches = len(asked) == 1 and amounts[asked[0]] * MILLI == amounts.get(CPU)
    return asked[0].removeprefix(RESOURCE_PREFIX) if matches else ""


def _at_limits(containers: tuple[_Container, ...]) -> tuple[_Container, ...]:
    return tuple(each._replace(charge={CPU: each.limit}) for each in containers)


def _peak(main: tuple[_Container, ...], init: tuple[_Container, ...]) -> Amounts:
    """Init containers run one at a time, each beside the sidecars that started before it."""
    sidecars: Amounts = {}
    phases = []
    for container in init:
        if container.restarts:
            sidecars = summed(sidecars, container.charge)
        else:
            phases.append(summed(sidecars, container.charge))
    return largest(*phases, summed(sidecars, *(container.charge for container in main)))


def _pod_level_requests(pod: _Resources, containers: Amounts) -> Amounts:
    """A limit stands in for a request only where no container has one, except for huge pages."""
    implied = {
        name: limit
        for name, limit in pod.limits.items()
        if name not in containers or is_hugepages(name)
    }
    stated = {**implied, **pod.requests}
    return {name: amount for name, amount in stated.items() if name == CPU or is_memory(name)}


def _read_container(amounts: Reader[Amounts], status: _Status, value: Value) -> _Container:
    stated = optional(value, "resources", partial(_read_resources, amounts), _NO_RESOURCES)
    resources = _Resources({**stated.limits, **stated.requests}, stated.limits)
    name = optional(value, "name", fields.text, "")
    charge, limit = status.charge(name, resources.requests), stated.limits.get(CPU, 0)
    return _Container(name, charge, limit, resources.guaranteed, is_sidecar(value))


def _read_resources(amounts: Reader[Amounts], value: Value) -> _Resources:
    return _Resources(
        optional(value, "requests", amounts, {}), optional(value, "limits", amounts, {})
    )


def _read_status(amounts: Reader[Amounts], status: Value) -> _Status:
    def read_held(container: Value) -> tuple[str, Amounts]:
        in_effect: Amounts = optional(container, "resources.requests", amounts, {})
        granted: Amounts = optional(container, "allocatedResources", amounts, {})
        return optional(container, "name", fields.text, ""), largest(in_effect, granted)

    def is_infeasible(condition: Value) -> bool:
        found = fields.mapping(condition)
        return found.get("type") == "PodResizePending" and found.get("reason") == "Infeasible"

    held = optional(status, "containerStatuses", fields.list_of(read_held), ())
    held += optional(status, "initContainerStatuses", fields.list_of(read_held), ())
    held += ((_WHOLE_POD, read_held(status)[1]),)
    return _Status(
        dict(held), any(optional(status, "conditions", fields.list_of(is_infeasible), ()))
    )
