"""Text from a file or a cluster cannot leave the place that it is meant for."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.support.needs import REPOSITORY

ESCAPE = "\x1b]0;title\x07"
NODE = {"name": "n", "machine": "cores=4"}


@pytest.mark.parametrize(
    "name",
    ["..", ".", "../x", "a/b", "a\\b", "/a", "-a", "a\n", "a b", "a,fd=3", 'a"}', "<b>", ESCAPE],
)
@pytest.mark.parametrize("key", ["name", "pool", "power"])
def test_a_name_holds_nothing_that_a_path_an_option_or_markup_would_read(cli, key, name):
    refused = cli("plan", {"nodes": [NODE], "workloads": [{"name": "w", key: name}]}, status=2)
    assert f"workloads[0].{key}: " in refused.err
    assert refused.err.removesuffix("\n").isprintable()


def texts(value):
    if isinstance(value, dict):
        return [text for pair in value.items() for part in pair for text in texts(part)]
    return [text for item in value for text in texts(item)] if isinstance(value, list) else [value]


def test_no_text_of_a_kubernetes_object_reaches_the_terminal_as_it_is(cli, tmp_path):
    written = (REPOSITORY / "examples/kubernetes.yaml").read_text()
    items = [*yaml.load_all(written, yaml.BaseLoader)]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    shown = ""
    for text in dict.fromkeys(texts(items)):
        spoilt = listed.replace(json.dumps(text), json.dumps(text + ESCAPE))
        (tmp_path / "objects.json").write_text(spoilt)
        shown += "".join(cli("plan", "objects.json", status=None))
    assert "\\x1b]0;title" in shown
    assert "\x1b" not in shown


def test_no_text_forges_a_line_of_a_daemons_log():
    code = (
        "import logging, sys; from corelot.daemon.logging import log_to_standard_error as start;"
        "start(); logging.info('evicted %s', sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", code, f"{ESCAPE}\nforged"], capture_output=True)
    assert done.stderr.endswith(b" evicted \\x1b]0;title\\x07\n    forged\n")
