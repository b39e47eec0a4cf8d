import re
import shlex
import shutil
from glob import glob

import pytest

from corelot.cli.main import app_for
from corelot.formats.config.settings import ATTRIBUTE_KEYS, LENDING_KEYS, NODE_CONFIG_KEYS
from corelot.formats.config.workloads import KEYS
from corelot.model.refusal import Reason
from tests.support.needs import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *sorted((REPOSITORY / "docs").glob("*.md"))]
NODE = "{name: n, machine: cores=32 mhz=1200-3600, memory: 64Gi}"
READING = ("topology", "plan", "power", "doctor", "schema")
NOT_AT_HAND = {"db1.json", "-", "--cluster", "cluster.json"}


def blocks(language):
    fenced = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [block for page in PAGES for block in fenced.findall(page.read_text())]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert anchor in anchors(page.parent / path if path else page), (page.name, path)


def test_the_files_in_the_manual_are_valid(cli, tmp_path):
    (tmp_path / "node.yaml").write_text(f"nodes: [{NODE}]")
    files = [block for block in blocks("yaml") if not block.startswith("annotations:")]
    assert files
    for block in files:
        (tmp_path / "block.yaml").write_text(block)
        assert cli("plan", "node.yaml", "block.yaml").out


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("files.md", [*KEYS, *NODE_CONFIG_KEYS, *ATTRIBUTE_KEYS, *LENDING_KEYS]),
        ("planning.md", Reason),
    ],
)
def test_every_key_and_reason_is_documented(page, words):
    text = (REPOSITORY / "docs" / page).read_text()
    assert [word for word in words if f"`{word}`" not in text] == []


def test_each_picture_is_what_its_command_prints(cli, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    shown = [re.match(r"\$ corelot (.*)\n((?s:.*))", block) for block in blocks("text")]
    assert sum(map(bool, shown)) >= 2
    for command, picture in (each.groups() for each in shown if each):
        assert cli(*command.split()).out == picture


def test_the_python_in_the_manual_runs():
    [code] = blocks("python")
    exec(code, {})


def test_each_command_line_parses_and_those_that_only_read_run(cli, tmp_path, monkeypatch):
    """What runs workloads is tried in tests/live, and what needs a cluster in the lab."""
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    ran, tutorial = 0, (REPOSITORY / "docs/getting-started.md").read_text()
    (tmp_path / "workloads.yaml").write_text(re.findall(r"(?s)```yaml\n(.*?)```", tutorial)[0])
    for block in (*blocks("sh"), *blocks("bat")):
        monkeypatch.chdir(tmp_path / "".join(re.findall(r"^cd (examples.*)", block, re.MULTILINE)))
        for line in re.findall(r"(?:^ *|sudo |\| |-- )corelot ([^|&>\n]*)", block, re.MULTILINE):
            words = [w for word in shlex.split(line, comments=True) for w in glob(word) or [word]]
            app_for(words).parse_args(words)
            reads = words[0] in READING or words[:2] == ["kube", "manifests"]
            if reads and NOT_AT_HAND.isdisjoint(words):
                assert cli(*words).out
                ran += 1
    assert ran >= 15
