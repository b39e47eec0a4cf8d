import json
from pathlib import Path

import pytest

HOST = Path(__file__).with_name("capabilities.xml")


@pytest.fixture
def edited(cli, tmp_path):
    def read(old="", new="", status=0):
        (tmp_path / "host.xml").write_text(HOST.read_text().replace(old, new))
        printed = cli("topology", "host.xml", "--json", status=status)
        return printed.err if status else json.loads(printed.out)

    return read


def test_a_host_is_read_whole(edited):
    found = edited("<capabilities>", "<?xml version='1.0'?>\n<!-- host -->\n<capabilities>")
    assert found["cores"] == ["0,4", "1,5", "2,6", "3"]
    assert found["sockets"] == found["llcs"] == [*found["numa"].values()] == ["0-1,4-5", "2-3,6"]
    assert (found["offline"], found["memory"]) == ("7", 16 << 30)
    assert found["numa_details"]["0"]["hugepages"] == {"2Mi": 1 << 30}
    assert found["numa_details"]["0"]["distances"] == {"0": 10, "1": 21}
    assert found["tsc"] == {"hz": 2_400_001_000, "scalable": True}


def test_what_it_does_not_say_is_not_made_up(edited):
    assert edited(" scaling='yes'")["tsc"]["scalable"] is False
    assert edited("name='tsc'", "name='other'")["tsc"] is None
    assert edited("2400001000", "0")["tsc"] is None


def test_damage_is_reported_with_its_line(edited):
    assert "host.xml:5: 'fast' is not a whole number" in edited("2400001000", "fast", 2)
    assert "it lists no CPUs" in edited("cpus", "others", 2)


def test_a_node_has_its_machines_rate_unless_it_gives_one(plan):
    nodes = [
        {"name": "a", "machine": str(HOST)},
        {"name": "b", "machine": str(HOST), "tsc": {"hz": "2GHz"}},
    ]
    found = plan({"nodes": nodes})["nodes"]
    assert [found[name]["tsc_rates"] for name in "ab"] == [[2_400_001_000], [2_000_000_000]]
