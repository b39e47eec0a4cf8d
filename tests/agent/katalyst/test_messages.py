"""Bytes worked out from the protocol's tables.

A field starts with its number times 8, plus 0 for a varint or 2 for a length and that many bytes.
A map is a repeated message with the key in field 1 and the value in field 2.
"""

import pytest

from corelot.agent.katalyst import messages as m, rpc
from corelot.agent.katalyst.codec import BadMessageError, decode, encode

MINUS_ONE = b"\xff" * 9 + b"\x01"

METADATA = (
    m.ContainerMetadata(
        pod_uid="u",
        pod_namespace="ns",
        pod_name="p",
        container_name="c",
        container_type=m.ContainerType.SIDECAR,
        container_index=3,
        labels={"k": "v"},
        annotations={"a": "b"},
        qos_level="shared_cores",
        request_cpus=1,
        request_millicores=500,
        use_millicores=True,
    ),
    b"\x0a\x01u" b"\x12\x02ns" b"\x1a\x01p" b"\x22\x01c" b"\x28\x02" b"\x30\x03"
    b"\x3a\x06" b"\x0a\x01k\x12\x01v"
    b"\x42\x06" b"\x0a\x01a\x12\x01b"
    b"\x4a\x0cshared_cores" b"\x50\x01" b"\x58\xf4\x03" b"\x60\x01",
)  # fmt: skip

CHECKPOINT = (
    m.Checkpoint(
        {"u": m.AllocationEntries({"c": m.AllocationInfo(True, "share", {1: "0-3"}, {1: "8"})})}
    ),
    b"\x0a\x25" b"\x0a\x01u" b"\x12\x20"
    b"\x0a\x1e" b"\x0a\x01c" b"\x12\x19"
    b"\x08\x01" b"\x12\x05share"
    b"\x1a\x07" b"\x08\x01\x12\x030-3"
    b"\x22\x05" b"\x08\x01\x12\x018",
)  # fmt: skip

REQUEST = (
    m.AdviceRequest(
        {
            "u": m.ContainerAllocations(
                {"c": m.ContainerAllocation(m.ContainerMetadata("u"), m.AllocationInfo(owner="a"))}
            )
        },
        {"g": m.FeatureGate("g", "CPU", True)},
    ),
    b"\x0a\x16" b"\x0a\x01u" b"\x12\x11"
    b"\x0a\x0f" b"\x0a\x01c" b"\x12\x0a" b"\x0a\x03\x0a\x01u" b"\x12\x03\x12\x01a"
    b"\x12\x0f" b"\x0a\x01g" b"\x12\x0a" b"\x0a\x01g\x12\x03CPU\x18\x01",
)  # fmt: skip

BLOCK = m.WireBlock(300, [m.OverlapTarget("r", "u", "c", m.OverlapType.WITH_POOL)], "X")
POOL = m.CalculationInfo("share", {-1: m.NumaBlocks([BLOCK])})
RESPONSE = (
    m.AdviceResponse(
        {"share": m.CalculationEntries({"": POOL})},
        True,
        [m.ExtraEntry("p", m.ExtraValues({"k": "{}"}))],
        {"g": m.FeatureGate("g")},
    ),
    b"\x0a\x3a" b"\x0a\x05share" b"\x12\x31"
    b"\x0a\x2f" b"\x0a\x00" b"\x12\x2b"  # A pool's entry has the key "".
    b"\x0a\x05share" b"\x12\x22" b"\x08" + MINUS_ONE + b"\x12\x15"
    b"\x12\x13"  # Blocks are field 2.
    b"\x08\xac\x02" b"\x12\x0b" b"\x0a\x01r\x12\x01u\x1a\x01c\x20\x01" b"\x1a\x01X"
    b"\x10\x01"
    b"\x1a\x0e" b"\x0a\x01p" b"\x12\x09" b"\x0a\x07" b"\x0a\x01k\x12\x02{}"
    b"\x22\x08" b"\x0a\x01g" b"\x12\x03\x0a\x01g",
)  # fmt: skip


@pytest.mark.parametrize(
    ("message", "data"),
    [
        METADATA,
        CHECKPOINT,
        REQUEST,
        RESPONSE,
        (m.RemovePodRequest("u"), b"\x0a\x01u"),
        (m.Empty(), b""),
        (m.WireBlock(size=2**64 - 1), b"\x08" + MINUS_ONE),
        (m.ContainerAllocation(), b"\x0a\x00\x12\x00"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_bytes(message, data):
    assert encode(message) == data
    assert decode(type(message), data) == message


def test_fields_and_enum_values_of_a_later_release_do_no_harm():
    later = decode(m.ContainerMetadata, b"\x28\x09" + b"\x6a\x01x" + b"\x0a\x01u")
    assert later == m.ContainerMetadata(pod_uid="u", container_type=9)


@pytest.mark.parametrize("data", [RESPONSE[1][:-1], b"\xff", b"\x0a\x03\x0a\x01\xff"])
def test_what_is_cut_short_or_no_text_is_refused(data):
    with pytest.raises(BadMessageError):
        decode(m.AdviceResponse, data)


def test_paths():
    methods = [each for each in vars(rpc).values() if isinstance(each, rpc.Method)]
    assert sorted(each.path for each in methods) == [
        "/cpuadvisor.CPUAdvisor/AddContainer",
        "/cpuadvisor.CPUAdvisor/GetAdvice",
        "/cpuadvisor.CPUAdvisor/ListAndWatch",
        "/cpuadvisor.CPUAdvisor/RemovePod",
        "/cpuadvisor.CPUPlugin/GetCheckpoint",
    ]
