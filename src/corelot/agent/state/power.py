"""Which power settings are in force, and which changes an agent accepts. No I/O."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import FINISHED
from corelot.allocate.power.admission import impossibility
from corelot.allocate.power.node_config import PowerError
from corelot.allocate.power.periods import with_pods
from corelot.formats.config.power import check_requested
from corelot.formats.config.schedule import period_at
from corelot.formats.text.fields import FieldError
from corelot.model.errors import InputError, suggest
from corelot.model.node import AgentSettings
from corelot.model.power import PowerObjects, title
from corelot.model.selectors import Labels
from corelot.model.workload import Workload


def at_time(state: State, timestamp: float, labels: Mapping[str, Labels] = {}) -> State:
    """Return it with the period that is in force. `labels` has those of pods, by their uid."""
    period = None
    if schedule := state.allocatable.node_config.schedule:
        instances = state.instances.items()
        by_name = {name: labels[each.pod] for name, each in instances if each.pod in labels}
        period = with_pods(period_at(schedule, timestamp), by_name)
    return state if period == state.period else replace(state, period=period)


def check_change(old: State, new: State) -> None:
    """Refuse impossible settings. A fault that the hardware brought about stops nothing else."""
    if faults := _faults(new):
        known = _faults(old)
        for fault in (each for each in faults if each not in known):
            raise InputError(f"on {new.node}, {fault}")


def check_attached(state: State, workload: Workload) -> None:
    """`corelot run` has no files, so only the agent can tell a mistyped profile."""
    if name := workload.request.power:
        try:
            check_requested(name, state.settings.power_objects.all_profiles())
        except FieldError as error:
            raise InputError(f"--power: {error.cause}") from None
        if cause := impossibility(state.allocatable, name):
            raise InputError(f"--power: {cause}")


def without(state: State, names: Sequence[str]) -> AgentSettings:
    """Return the settings less some objects, each named as KIND/NAME."""
    objects = {title(each): each for each in state.settings.power_objects}
    for name in dict.fromkeys(names):
        if name not in objects:
            by_name = [key for key in objects if key.lower().endswith(f"/{name.lower()}")]
            advice = (
                suggest(by_name[0] if by_name else name, objects) if objects else "none is applied"
            )
            raise InputError(f"no power object is called {name[:80]!r}; {advice}")
        del objects[name]
    rest = PowerObjects.of(objects.values())
    profiles = rest.all_profiles()
    for name, instance in state.instances.items():
        for profile in (instance.workload.request.power, instance.wanted.request.power):
            if profile and profile not in profiles:
                raise InputError(f"{name} has the profile {profile}; stop or change that first")
    return replace(state.settings, power_objects=rest)


def _faults(state: State) -> list[PowerError]:
    hopeless = (
        PowerError(name, cause)
        for name, instance in state.instances.items()
        if (profile := instance.wanted.request.power) and instance.phase not in FINISHED
        if (cause := impossibility(state.allocatable, profile))
    )
    return [*hopeless, *state.power.faults]
