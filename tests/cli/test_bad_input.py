import pytest

NODE = "nodes:\n  - name: a\n    machine: cores=8\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workload: []", "f.yaml:1: workload: unknown key; did you mean 'workloads'?"),
        (
            "workloads:\n  - name: a\n    cpuu: 1",
            "f.yaml:3: workloads[0].cpuu: unknown key; did you mean 'cpu'?",
        ),
        ("workloads:\n  - cpu: 1", "f.yaml:2: workloads[0]: 'name' is missing; add a line like"),
        ("workloads:\n  name: a", "f.yaml:1: workloads: expected a list, found a mapping"),
        (
            "workloads:\n  - name: a\n    memory: 512m",
            "f.yaml:3: workloads[0].memory: '512m' means",
        ),
        ("workloads:\n  - name: a\n    qos: dedicatd", "did you mean 'dedicated'?"),
        (
            "workloads:\n  - {name: a, qos: dedicated,\n cpu: 1.5}",
            "f.yaml:3: workloads[0].cpu: dedicated",
        ),
        ("workloads:\n  - {name: a, lend: true}", "workloads[0].lend: this needs exclusive CPUs"),
        ("workloads:\n  - {name: a, command: sleep 5}", "passes through no shell"),
        (
            "workloads:\n  - {name: a, hugepages: {2Mi: 512}}",
            "hugepages.2Mi: give the bytes of a whole number of pages, such as 1Gi",
        ),
        ("workloads:\n  - {name: a, pool: reclaim}", "keeps the name 'reclaim' for itself"),
        (
            "workloads:\n  - {name: a, unit: a.timer}",
            "workloads[0].unit: a timer runs no workload",
        ),
        ("workloads:\n  - {name: a/b}", "'a/b' cannot be a name"),
        (
            "workloads:\n  - name: a\n  - name: a",
            "f.yaml:3: workloads[1]: 'a' is also given at f.yaml:2",
        ),
        ("workloads:\n  - name: a\n    cpu: 1\n    cpu: 2", "f.yaml:4: cpu: also given on line 3"),
        ('{"workloads": [\n{"name": "a",\n"cpu": "x"}]}', "f.yaml:3: workloads[0].cpu: 'x' is not"),
        ('{"workloads": [],\n"workloads": []}', "f.yaml:2: workloads: also given on line 1"),
        (
            "workloads:\n\t- name: a",
            "f.yaml:2: found character that cannot start any token; indent with spaces",
        ),
        ("workloads: [\n{name: a}", "check indents, quotes and brackets"),
        ('{"workloads": [{},\n{"env": {"A": 1,\n"A": 2}}]}', "f.yaml:3: A: also given on line 2"),
        ("x-a: &a {}\nagent:\n  <<: *a\n  <<: *a", "f.yaml:4: <<: also given on line 3; list them"),
        ('{"workloads": [{"command": ["a", // b\n"c"]}]}', "f.yaml:1: JSON has no comments"),
        ('// a\n{\n"agent": {}}', "f.yaml:1: JSON has no comments"),
        ('{}\n{}\n{"agent', "f.yaml:3: the JSON is cut short or broken"),
        ("agent: {reserved_cpus: 0,32}", "column 26 reads as a key with no value"),
        ("agent: {labels: {disk:ssd}}", "put a space after each colon"),
        ("agent:\n  slots:1\n  zone: a", "put a space after the colon"),
        ("agent:\n  slots = 1\n  zone: a", "write `key: value`"),
        ("agent:\n  zone: a\n  slots:\xa01\n", "retype the no-break space (U+00A0)"),
        ("agent:\n  labels:\n    a\u200b: b", "retype the zero width space (U+200B)"),
        ("agent\uff1a\n  zone: a", "retype the fullwidth colon (U+FF1A)"),
        ("```yaml\nagent: {}\n```", "remove the ``` lines"),
        ("agent:\n  zone: a\n<<<<<<< HEAD\n  slots: 1", "resolve the merge conflict"),
        ("agent:\n  zone: {{ zone }}", "fill the template"),
        ('agent:\n  zone: "C:\\data"', "with backslashes in 'single quotes'"),
        ("kind: Pod", "f.yaml:1: 'apiVersion' is missing"),
        ("[" * 100, "nested more than 64 levels deep"),
        ("just words", "f.yaml:1: expected lines of `key: value`"),
        (
            "a: &a [x,x,x,x,x,x,x,x]\n"
            + "".join(
                f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
            ),
            "aliases expand",
        ),
        (
            NODE + "    reserved_cpus: 7-9",
            "f.yaml:4: nodes[0].reserved_cpus: the machine has no CPU 8-9",
        ),
        ("nodes:\n  - {name: a, machine: absent.xml}", "f.yaml:2: nodes[0].machine: "),
        (
            NODE + "    running:\n      - {instance: w.0, cpus: 99}",
            "f.yaml:5: nodes[0].running[0].cpus: the machine has no CPU 99",
        ),
        (
            NODE + "    running: [{instance: w.0, cpus: 1}, {instance: w.1, cpus: 1-2}]",
            "CPU 1 is w.1's",
        ),
        (
            NODE + "    running: [{instance: w.0}, {instance: w.0}]",
            "'w.0' is also given at f.yaml:4",
        ),
        (
            "agent:\n  reserved_cpus: 8000",
            "f.yaml:2: agent.reserved_cpus: the machine has no CPU 8000",
        ),
        (
            "auction:\n  starting_weight: nan",
            "f.yaml:2: auction.starting_weight: 'nan' is not a weight",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_the_place_the_cause_and_the_remedy(cli, tmp_path, text, message):
    (tmp_path / "f.yaml").write_text(text)
    printed = cli("plan", "f.yaml", status=2)
    assert message in printed.err
    assert printed.out == ""


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["plan", "absent.yaml"], 2, "absent.yaml: No such file"),
        (["plan"], 2, "See `corelot plan --help`"),
        (["plan", {}, "--jsno"], 2, "unknown option --jsno"),
        (["plan", {}, "--drain", "z"], 2, "there is no such node or zone"),
        (["plan", {}, "--explain", "z"], 2, "there is no such instance"),
        (["plan", {}, "--html", "absent/plan.html"], 2, "name a file that can be written"),
        (["plan", {}, "--html", "1.json"], 2, "would overwrite an input"),
        (["stats"], 2, "status"),
        (["apply", {"workloads": [{"name": "a"}]}], 2, "'command' is missing"),
        (
            ["apply", {"workloads": [{"name": "a", "command": ["x"], "cwd": "absent"}]}],
            2,
            "no folder",
        ),
        (["up", {"nodes": [{"name": "a", "machine": "cores=1"}]}], 2, "only for `corelot plan`"),
        (["stop", "web"], 2, "nothing is called 'web'"),
        (["logs", "../web"], 2, "there is no log of '../web'"),
        (["run"], 125, "name a command"),
        (["run", "--qos", "dedicated", "--cpu", "0.5", "--", "true"], 125, "--cpu: dedicated work"),
        (["run", "--limit", "memory=1", "--", "true"], 125, "--limit memory: nothing runs"),
        (["run", "--env", "A", "--", "true"], 125, "write NAME=VALUE"),
    ],
)
def test_a_bad_command_starts_nothing(cli, tmp_path, arguments, status, message):
    assert message in cli(*arguments, status=status).err
    assert not (tmp_path / "home").exists()
