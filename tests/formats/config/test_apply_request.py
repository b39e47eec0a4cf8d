from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.config.settings import AGENT_KEYS
from corelot.model.node import AgentSettings

EVERY_KEY = {
    "reserved_cpus": "0",
    "reserved_memory": "1Gi",
    "memory": "8Gi",
    "disk": "1Gi",
    "slots": "9",
    "hugepages": {"2Mi": "4Mi"},
    "resources": {"gpu": "1"},
    "power": {"share": "eco"},
    "zone": "a",
    "labels": {"a": "b"},
    "taints": ["t"],
    "tsc": {"hz": "2GHz"},
    "ramp_up": "1s",
    "overlap": False,
    "evict_after": "1s",
    "cgroup_root": "x",
    "metrics": "99",
    "isolate_host": True,
    "observe": True,
    "ignore_neighbours": True,
}


def applied(current, *, whole=False, **sections):
    return read_apply_request(sections, whole=whole).settings(current)


def test_each_setting_is_applied_and_leaves_the_others_as_they_are():
    assert EVERY_KEY.keys() == AGENT_KEYS.keys()
    settings = AgentSettings()
    for key, value in EVERY_KEY.items():
        before, settings = settings, applied(settings, agent={key: value})
        assert settings != before
    assert settings == applied(AgentSettings(), agent=EVERY_KEY) == applied(settings, agent={})
    ruled = applied(applied(settings, auction={"max_starting": "2"}), auction={"strategy": "pack"})
    assert (ruled.auction.max_starting, ruled.auction.strategy) == (2, "pack")


def test_a_key_with_no_value_returns_to_its_default_as_does_one_that_a_whole_file_lacks():
    settings = applied(AgentSettings(), agent={"metrics": "99", "zone": "a"})
    only_zone = applied(AgentSettings(), agent={"zone": "a"})
    assert applied(settings, agent={"metrics": None}) == only_zone
    assert applied(settings, agent={"zone": "a"}, whole=True) == only_zone
