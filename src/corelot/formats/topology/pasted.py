"""Text as people paste it from a terminal, a ticket or a chat, and formats that only look right."""

import re

_FENCE = re.compile(r"[ \t>]*(?:```|~~~)")
_QUOTED, _QUOTED_FENCE = re.compile(r"^(?:> ?)+"), re.compile(r"(?:> ?)+(?:```|~~~)")
_PROMPT = re.compile(
    r"""
    (?:\([\w./-]{1,80}\)\ )?  # That of a Python environment.
    (?: \[?[\w.-]+@[\w.-]+[^\n$#%]{0,200}[$#%] (?:\s|$)  # [root@db1 ~]# and user@db1:~$
    |   (?:\S{0,200}\ ?[$%]|PS\ .{0,200}>|[\u276f\u279c]) (?:\s|$)
    |   -?\w*sh-[0-9.]+\# (?:\s|$)  # sh-4.4#
    |   \#\ +(?:cat|uname|ssh|hostname|chroot|nproc)\b
    |   (?:\S{0,200}\ ?[#>]\ *)? (?:(?:\w+=\S++|sudo)\ +){0,4}  # Any prompt before these commands.
        (?:/\S{0,40}/)? (?:lscpu|numactl|virsh|lstopo) (?:\ +[-|]|(?:\ +\w+)?\ *$)
    )
    """,
    re.VERBOSE,
)
_USE_LSCPU = "use `LC_ALL=C lscpu -p`"
_USE_VIRSH = "use `virsh capabilities`"
_USE_NUMACTL = "use `numactl -H`, or better `LC_ALL=C lscpu -p`"
_USE_SAVE = "run `corelot topology --save FILE` on that machine"
_USE_LSTOPO = "use `lstopo --disallowed --of xml`"
_FOREIGN = (
    (r"^<domainCapabilities\b", "virsh domcapabilities", _USE_VIRSH),
    (r"^<domain\b", "a guest's XML, from virsh dumpxml", _USE_VIRSH),
    (r"^<sysinfo\b", "virsh sysinfo", _USE_VIRSH),
    (r"^CPU frequency:", "virsh nodeinfo", _USE_VIRSH),
    (r"^processor\s*:", "/proc/cpuinfo", _USE_LSCPU),
    (r"^(?:Node \d+ )?MemTotal:", "/proc/meminfo", _USE_NUMACTL),
    (r"^Machine\b.*\n\s+(?:Package|Socket|NUMANode|Group)", "lstopo's text", _USE_LSTOPO),
    (r"^<svg\b|^\S?PNG\r?$|^%PDF", "a picture", _USE_LSTOPO),
    (r"^# dmidecode|^Handle 0x\w+, DMI", "dmidecode's output", _USE_LSCPU),
    (r"^\s*\*-(?:core|cpu)\b|^H/W path", "lshw's output", _USE_LSCPU),
    (r"^numa_hit\b|^Per-node ", "numastat's output", _USE_NUMACTL),
    (r"^policy: \w+\s*\npreferred", "numactl --show", _USE_NUMACTL),
    (r"^NAME\s+ONE-SIZE", "lscpu --caches", _USE_LSCPU),
    (r"^RANGE\s+SIZE\s+STATE", "lsmem's output", _USE_NUMACTL),
    (r"CPU Affinity\s+NUMA Affinity", "nvidia-smi topo", _USE_LSTOPO),
    (
        r"^CPU type:.*\n(?:.*\n){0,3}Hardware Thread Topology",
        "likwid-topology's output",
        _USE_LSCPU,
    ),
    (r"^Core and Socket Information", "DPDK's cpu_layout.py", _USE_LSCPU),
    (r"^Coreinfo v|^Logical to Physical Processor Map", "Coreinfo's output", _USE_SAVE),
    (r"^OS Name:", "systeminfo's output", _USE_SAVE),
    (r"^NodeName=", "Slurm's description of a node", _USE_LSCPU),
    (r"^Allocatable:", "kubectl describe node", "give `kubectl get nodes -o json` to corelot plan"),
    (r"\bapiVersion\"?:", "a Kubernetes object", "give it to corelot plan as a FILE"),
    (r"\APK\x03\x04", "a zip archive", "unpack it, or use tar"),
)
_LOOKED_AT = 1 << 14


def without_prompts(text: str) -> str:
    """Blank all outside Markdown fences, and prompt lines. The other lines keep their numbers."""
    lines = text.splitlines()
    if any(_QUOTED_FENCE.match(line) for line in lines) or all(
        map(_QUOTED.match, filter(None, lines))
    ):
        lines = [_QUOTED.sub("", line) for line in lines]
    fences = [n for n, line in enumerate(lines) if _FENCE.match(line)]
    inside = range(len(lines))
    spans = zip(fences[::2], [*fences[1::2], len(lines)], strict=False)
    kept = {n for first, last in spans for n in inside[first + 1 : last]} if fences else inside
    return "".join(
        f"{line}\n" if n in kept and not _PROMPT.match(line.lstrip()) else "\n"
        for n, line in enumerate(lines)
    )


def foreign_format(text: str) -> str | None:
    """Say what a well-known format is, and what to give in its place."""
    for pattern, name, remedy in _FOREIGN:
        if re.search(pattern, text[:_LOOKED_AT], re.MULTILINE):
            return f"this is {name}; {remedy}"
    return None
