"""The gang of a pod: the pods that are bound together with it, or not at all."""

from collections.abc import Mapping
from typing import NamedTuple

from corelot.formats.kubernetes.index import Key
from corelot.model.selectors import Labels

GANG_SIZE = "scheduler.corelot/gang-size"
POD_GROUP = "PodGroup"

_COSCHEDULING, _VOLCANO = "scheduling.x-k8s.io/pod-group", "scheduling.k8s.io/group-name"


class Gang(NamedTuple):
    """It is named after a PodGroup, or after the owner of its pods."""

    key: Key
    size: int = 0
    """As the pod states it; 0 if it does not."""


def read_gang(owner: Key, labels: Labels, annotations: Mapping[str, object]) -> Gang | None:
    written = str(annotations.get(GANG_SIZE, ""))
    size = int(written) if written.isascii() and written.isdigit() and len(written) < 7 else 0
    if name := labels.get(_COSCHEDULING) or annotations.get(_VOLCANO):
        return Gang(Key(POD_GROUP, owner.namespace, str(name)), size)
    is_asked = GANG_SIZE in annotations or annotations.get("corelot/gang", "false") != "false"
    return Gang(owner, size) if is_asked else None
