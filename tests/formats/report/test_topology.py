import json

from corelot.formats.report.topology import topology_document
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.topology import Device, DeviceKind, NumaNode, Topology


def test_has_every_part_in_a_form_that_json_keeps():
    big, little, both = map(CpuSet.parse, ["1-2", "0", "0-2"])
    node = NumaNode(0, both, 8 << 30, {2 << 20: 4 << 20, 1 << 30: 1 << 30}, {0: 10, 3: 17})
    topology = Topology(
        cpus=both,
        cores=(little, big),
        sockets=(both,),
        numa=(node, NumaNode(3, EMPTY, 1 << 30)),
        core_types=(big, little),
        offline=CpuSet.parse("3"),
        isolated=big,
        mhz=(400, 4800),
        devices=(
            Device(DeviceKind.OTHER, "0000:00:00.0"),
            Device(DeviceKind.GPU, "0000:3b:00.0", ("card0",), 0),
            Device(DeviceKind.NETWORK, "", ("usb0",)),
        ),
    )
    document = topology_document(topology)
    assert json.loads(json.dumps(document)) == document
    assert document == {
        "cpus": "0-2",
        "cores": ["0", "1-2"],
        "sockets": ["0-2"],
        "llcs": [],
        "numa": {"0": "0-2", "3": ""},
        "offline": "3",
        "isolated": "1-2",
        "core_types": ["1-2", "0"],
        "memory": 9 << 30,
        "mhz": [400, 4800],
        "tsc": None,
        "devices": [
            {"kind": "gpu", "address": "0000:3b:00.0", "names": ["card0"], "numa": 0},
            {"kind": "network", "address": None, "names": ["usb0"], "numa": None},
        ],
        "numa_details": {
            "0": {
                "memory": 8 << 30,
                "hugepages": {"2Mi": 4 << 20, "1Gi": 1 << 30},
                "distances": {"0": 10, "3": 17},
            },
            "3": {"memory": 1 << 30, "hugepages": {}, "distances": {}, "gpu": False},
        },
    }
