"""What the commands say about VMs."""

from corelot.cli.output import complain
from corelot.formats.report.entries import Json
from corelot.model.refusal import some_of

_MOST_WARNINGS = 8


def stranded_in(document: Json) -> list[str]:
    """Return a warning for the VMs of a plan that no other node could take."""
    by_cause: dict[str, list[str]] = {}
    for name, entry in document["placed"].items():
        if cause := entry.get("stranded"):
            by_cause.setdefault(cause, []).append(name)
    lines = [
        f"warning: no other node could take {some_of(names)}: {why}"
        for why, names in by_cause.items()
    ]
    if len(lines) > _MOST_WARNINGS:
        lines[_MOST_WARNINGS:] = ["warning: more VMs could go nowhere else; see --json"]
    return lines


def print_libvirt(document: Json) -> None:
    found = document["libvirt"]
    name = found["instance"]
    if found["xml"]:
        complain(f"{name} on {found['node']}")
        print(found["xml"])
    else:
        why = document["unplaced"].get(name, {}).get("message", "it ends with its node")
        complain(f"no place for {name}: {why}")
