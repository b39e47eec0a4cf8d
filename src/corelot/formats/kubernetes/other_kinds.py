"""Objects of kinds that corelot does not read. One that makes pods must not pass unnoticed."""

from collections.abc import Iterator, Sequence

from corelot.auction.types import PendingInstance
from corelot.formats.kubernetes.index import Object
from corelot.formats.text.fields import Value
from corelot.model.workload import Workload

_HISTORY = "ControllerRevision"  # It holds a past template of an object that is read.
# Policies and patches have containers too, and make no pods.
_NO_TEMPLATES = frozenset({
    "metadata", "status", "rules", "validate", "mutate", "pattern", "patch", "patches",
    "patchStrategicMerge", "overlay", "parameters", "versions",
})  # fmt: skip


def unread_workloads(
    others: Sequence[Object], objects: Sequence[Object]
) -> dict[Object, PendingInstance]:
    """Return an instance that cannot be placed for each, unless what it has made is here too."""
    holders = [
        each
        for each in others
        if each.key.kind != _HISTORY
        and _holds_template(each.value)
        and not _is_scaled_to_zero(each.value)
    ]
    made = (each for each in (*objects, *holders) if not _is_scaled_to_zero(each.value))
    owners = {owner for each in made for owner in _owners(each)} if holders else ()
    found = {}
    for source in holders:
        kind, namespace, name = source.key
        if (kind.partition(".")[0], namespace, name) not in owners:
            title = f"{kind.lower()}:{source.key.title}"
            workload = Workload(name=title).barred(
                f"the kind {kind}; give its pods or a Deployment"
            )
            found[source] = PendingInstance(title, workload, 0)
    return found


def _holds_template(value: Value, *, is_template: bool = True) -> bool:
    """Under a key that does not say so, only containers with an image make a template."""
    match value:
        case {"containers": [{"image": _}, *_]}:
            return True
        case {"containers": [{}, *_]} | {"container": {"image": _}} if is_template:
            return True
        case {"domain": {"devices": _} | {"memory": _} | {"resources": _}} if is_template:
            return True
        case list():
            return any(_holds_template(each, is_template=is_template) for each in value)
        case dict():
            return any(
                _holds_template(each, is_template=_names_template(key, is_template))
                for key, each in value.items()
                if key not in _NO_TEMPLATES
            )
    return False


def _is_scaled_to_zero(value: Value) -> bool:
    match value:
        case {"spec": {"replicas": "0" | 0}}:
            return True
    return False


def _names_template(key: str, in_template: bool) -> bool:
    return in_template if key == "spec" else "template" in key.lower() or "pod" in key.lower()


def _owners(source: Object) -> Iterator[tuple[str, str, str]]:
    match source.value:
        case {"metadata": {"ownerReferences": list(references)}}:
            for reference in references:
                match reference:
                    case {"kind": str(kind), "name": str(name)}:
                        yield kind, source.key.namespace, name
