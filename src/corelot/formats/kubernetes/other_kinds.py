"""Objects of kinds that corelot does not read. One that makes pods must not pass unnoticed."""

from collections.abc import Iterator, Sequence

from corelot.auction.types import PendingInstance
from corelot.formats.kubernetes.index import Object
from corelot.formats.text.fields import Value
from corelot.model.workload import Workload

_HISTORY = "ControllerRevision"  # It holds a past template of an object that is read.


def unread_workloads(
    others: Sequence[Object], objects: Sequence[Object]
) -> dict[Object, PendingInstance]:
    """Return an instance that cannot be placed for each, unless what it has made is here too."""
    holders = [each for each in others if each.key.kind != _HISTORY and _holds_template(each.value)]
    owners = {owner for each in (*objects, *holders) for owner in _owners(each)} if holders else ()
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
    """Policies have containers too, but under keys such as `pattern`."""
    match value:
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
                if key not in ("metadata", "status")
            )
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
