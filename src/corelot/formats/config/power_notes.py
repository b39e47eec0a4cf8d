"""Warnings about power objects that are valid, and unlikely to do what their author meant."""

from collections.abc import Iterable, Iterator, Sequence

from corelot.allocate.power.object_index import PowerObjectIndex
from corelot.allocate.power.resolve_profile import resolve
from corelot.model.node import HOSTNAME_LABEL, Node
from corelot.model.power import PowerProfile
from corelot.model.power_objects import PowerObject, title
from corelot.model.refusal import some_of


def beyond_configs(nodes: Iterable[Node], directory: PowerObjectIndex) -> Iterator[str]:
    """Intel's Power Manager would have had no agent on these nodes."""
    for node in nodes:
        if not directory.manages(node) and any(_selecting(node.node_config.power_objects)):
            yield f"no PowerConfig selects {node.name}, yet objects that select it count there"
            return


def selecting_nothing(objects: Iterable[PowerObject], nodes: Sequence[Node]) -> Iterator[str]:
    used = {name for node in nodes for name in _selecting(node.node_config.power_objects)}
    if not (unused := [name for name in _selecting(objects) if name not in used]):
        return
    which = "none of the nodes"
    if len(nodes) == 1:
        which = f"other nodes than {nodes[0].attributes.labels.get(HOSTNAME_LABEL, nodes[0].name)}"
    yield f"power objects that select {which}: {some_of(unused)}"


def unusable_profiles(profiles: Iterable[PowerProfile], nodes: Sequence[Node]) -> Iterator[str]:
    """A profile alone changes no CPU, so this is no error until something names it."""
    bound = {name for node in nodes for name in node.node_config.power.by_pool.values()}
    for profile in (each for each in profiles if each.name not in bound):
        obstacle = ""
        for node in nodes:
            if (found := resolve(profile, node.topology)).able:
                break
            obstacle = found.obstacle if found.impossible else obstacle
        else:
            if obstacle:
                yield f"the profile {profile.name} cannot be had on any node: {obstacle}"


def _selecting(objects: Iterable[PowerObject]) -> Iterator[str]:
    return (title(each) for each in objects if not isinstance(each, PowerProfile))
