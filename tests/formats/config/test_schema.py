import json
import re

import pytest
import yaml
from jsonschema import Draft7Validator

from corelot.formats.config.nodes import NODE_KEYS
from corelot.formats.config.power import PROFILE_KEYS
from corelot.formats.config.settings import AGENT_KEYS, AUCTION_KEYS
from corelot.formats.config.workloads import KEYS
from corelot.model.errors import InputError
from tests.support.needs import REPOSITORY

PUBLISHED = (REPOSITORY / "docs/corelot.schema.json").read_text()
SCHEMA = json.loads(PUBLISHED)
SECTIONS = SCHEMA["else"]["properties"]
SPELLINGS = """[
    0, 2, -1, 0.5, "2", true, web, база-1, ../x, 500m, 8Gi, 1.5G, 8GB, 512m, 1e3, 10s, 10us, 2.4GHz,
    60%, 2400000000, "0-3, 8", "", dedicated, dedicated_cores, bind, pack, powersave, TERM, vm,
    "127.0.0.1:9464", [], [a, 1], [0, 2-3], {}, {a: b}, {a: }, {a: true}, {gpu: 1}, {2Mi: 4Gi},
    {cpu: 2}, {nofile: [1, 2]}, {hz: 2.4GHz}, {share: eco}, {uncore: {min: 50%}},
    {uncore: [{package: 0}]}
]"""


def mistakes(document):
    return [error.json_path for error in Draft7Validator(SCHEMA).iter_errors(document)]


def test_the_published_schema_is_what_the_command_prints(cli):
    assert cli("schema").out == PUBLISHED, "run: corelot schema > docs/corelot.schema.json"
    Draft7Validator.check_schema(SCHEMA)


def test_the_examples_and_the_files_in_the_manual_are_valid():
    texts = [file.read_text() for file in (REPOSITORY / "examples").rglob("*.yaml")]
    for page in (REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")):
        texts += re.findall(r"```yaml\n(?!annotations:)(.*?)```", page.read_text(), re.DOTALL)
    assert len(texts) > 15
    for text in texts:
        assert [path for each in yaml.safe_load_all(text) for path in mistakes(each)] == [], text


def test_it_has_the_sections_that_are_read(cli):
    assert cli("plan", {"?": 1}, status=2).err.endswith(f"choose from {', '.join(SECTIONS)}\n")


@pytest.mark.parametrize(
    ("section", "readers"),
    {
        "workloads": KEYS,
        "nodes": NODE_KEYS,
        "power_profiles": PROFILE_KEYS,
        "agent": AGENT_KEYS,
        "auction": AUCTION_KEYS,
    }.items(),
)
def test_what_a_key_takes_is_valid(section, readers):
    forms = SECTIONS[section].get("items", SECTIONS[section])["properties"]
    spellings = yaml.safe_load(SPELLINGS)
    as_read = json.loads(json.dumps(spellings), parse_int=str, parse_float=str)
    flagged = []
    for key, read in readers.items():
        for spelling, value in zip(spellings, as_read, strict=True):
            try:
                read(value)
            except InputError:
                continue
            if not Draft7Validator(forms[key]).is_valid(spelling):
                flagged.append((key, spelling))
    assert flagged == []


@pytest.mark.parametrize(
    "keys",
    [
        *("cpuu: 1", "qos: dedicatd", "memory: 512m", "memory: 8GB", "cpu: -1", "cpu: 2Gi"),
        *("command: sleep 5", "command: []", "replicas: 1.5", "name: a/b", "name: ", "gang: 2"),
        *("limits: {disk: 1}", "hugepages: {2Mi: many}", "cpus: all", "stop_timeout: 1d"),
    ],
)
def test_mistakes_are_flagged(cli, keys):
    document = {"workloads": [{"name": "a", **yaml.safe_load(keys)}]}
    assert [path[:14] for path in mistakes(document)] == ["$.workloads[0]"]
    cli("plan", document, status=2)
