import json
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.config.inputs import read_inputs
from corelot.formats.config.workloads import KEYS, read_workload
from corelot.formats.text.documents import parse_documents
from corelot.formats.text.yaml_tree import parse_yaml
from corelot.model.cpuset import CpuSet
from corelot.model.errors import InputError

CLEAN = "workloads:\n  - {name: db, qos: dedicated, cpu: 2, command: [db]}\n"


def read(tmp_path, *contents):
    files = [tmp_path / f"{number}.yaml" for number in range(len(contents))]
    for file, content in zip(files, contents, strict=True):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_inputs(map(str, files))


def workloads(inputs):
    return [workload for workload, _ in inputs.workloads]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r"),
        "x-base: &base {qos: dedicated, cpu: 2}\nworkloads: [{<<: *base, name: db, command: [db]}]",
        '{"$schema": "corelot.schema.json"}\n{"workloads": [{"name": "db", "replicas": 1.0, '
        '"qos": "dedicated", "cpu": 2, "command": ["db"]}]}\n---\n{}',
        '{"workloads": [{"name": "db", "qos": "dedicated", "cpu": 2, "command": ["db",],},]}',
        f"---\n# nothing\n---\n{CLEAN}---\n",
        "workloads: [{<<: {qos: Dedicated, cpu: 9}, name: db, cpu: '2', command: [db], pool: }]",
        '{\t"workloads":[{"name":"db", "qos": "dedicated_cores", "cpu": 2.0, "command": ["db"]}]}',
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    assert workloads(read(tmp_path, saved)) == workloads(read(tmp_path, CLEAN))


def test_scalars_keep_the_text_that_was_written(tmp_path):
    text = (
        "workloads: [{name: a, replicas: 010, command: [no, 010, 1.10, 1:30], env: {A: on, B: }}]"
    )
    [workload] = workloads(read(tmp_path, text))
    assert workload.launch.command == ("no", "010", "1.10", "1:30")
    assert (workload.launch.env, len(workload.indices)) == ({"A": "on", "B": ""}, 10)


@pytest.mark.parametrize("name", ["データベース", "सेवा", "база-1"])
def test_names_in_other_scripts(name):
    assert read_workload({"name": name}).name == name


def test_files_merge_and_reach_the_agent_unchanged(tmp_path):
    inputs = read(
        tmp_path,
        "agent: {reserved_cpus: [0, 2-3]}\n---\nworkloads: [{name: a, command: [a], cwd: data}]",
        "agent: {metrics: 9464}\n" + CLEAN,
    )
    assert inputs.settings.node_config.reserved_cpus == CpuSet.parse("0,2-3")
    assert inputs.settings.metrics == ("127.0.0.1", 9464)
    assert [w.launch.cwd for w in workloads(inputs)] == [
        str(tmp_path / "data"),
        str(tmp_path),
    ]
    assert list(read_apply_request(inputs.apply_request()).workloads) == workloads(inputs)


def test_an_empty_section_is_sent_so_that_it_replaces_the_agents(tmp_path):
    assert read(tmp_path, "agent: {}").apply_request() == {"workloads": [], "agent": {}}


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("workloads: [{name: a, memory: 512}]", ":1: workloads[0].memory"),
        ("nodes:\n- {name: a, machine: cores=1, disk: 100}", ":2: nodes[0].disk"),
        ("agent:\n  reserved_memory: 2048", ":2: agent.reserved_memory"),
        ("workloads: [{name: a, memory: 512Ki, disk: 1073741824}, {name: b, memory: 0}]", None),
    ],
)
def test_a_small_size_without_a_unit_draws_a_warning(tmp_path, text, place):
    found = [each.partition(": a size with no unit")[0] for each in read(tmp_path, text).warnings]
    assert found == ([f"{tmp_path / '0.yaml'}{place}"] if place else [])


def test_a_closed_standard_input_is_named(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(InputError, match="standard input: It is closed"):
        read_inputs(["-"])


@pytest.mark.parametrize(
    "env", ["A=secret", "{A=secret: }", "{A: x,secret}", "{A: *secret}", "{A: !secret }"]
)
def test_a_slip_under_env_shows_no_value(tmp_path, env):
    with pytest.raises(InputError, match=r"0\.yaml:1: ") as refused:
        read(tmp_path, f"workloads: [{{name: a, env: {env}}}]")
    assert "secret" not in str(refused.value)


def test_a_long_dump_that_is_cut_short_is_not_read_again_as_yaml(tmp_path):
    with pytest.raises(InputError, match=r":3: the JSON is cut short"):
        read(tmp_path, f'{{"a":\n"{"x" * (1 << 20)}",\n"b')


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.text()
    | st.sampled_from(["1", "-1", "2Mi", "1e99", "dedicated"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["cpu", "2Mi", "nofile", ""]), inner)
    ),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(list(KEYS)), anything, max_size=2))
def test_any_value_is_read_or_refused_with_its_key(keys):
    try:
        read_workload({"name": "a", **keys})
        complaint = None
    except InputError as error:
        complaint = str(error)
    assert complaint is None or any(key in complaint for key in keys)


@given(st.binary() | st.text("[]{}:,-&*!<?'\" \n\ta1").map(str.encode))
def test_any_bytes_are_read_or_refused_with_the_file(data):
    try:
        sources = [document.source for document in parse_documents(data, "f.yaml", Path())]
    except InputError as error:
        sources = [str(error).partition(":")[0]]
    assert set(sources) <= {"f.yaml"}


def paths(value):
    yield ()
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield from ((step, *rest) for rest in paths(value[step]))


tricky = st.text('a,:{}[]"\\ \n', max_size=3)
nested = st.recursive(
    st.none() | st.integers() | tricky,
    lambda x: st.lists(x) | st.dictionaries(tricky, x),
    max_leaves=8,
)


@given(st.dictionaries(tricky, nested, max_size=3))
def test_json_and_yaml_agree_on_values_and_lines(value):
    text = json.dumps(value, indent=1)
    [document], [tree] = parse_documents(text.encode(), "f", Path()), parse_yaml(text, "f")
    assert document.value == tree.value
    for path in paths(value):
        assert document.line_of((*path, "absent")) == tree.line_of(path)


def test_a_byte_order_mark_in_the_middle_of_a_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r":2: .*\(U\+FEFF\)"):
        read(tmp_path, f"\ufeffauction: {{}}\n\ufeff{CLEAN}")
