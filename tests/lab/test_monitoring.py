"""The alert rules and the dashboard against a real Prometheus, and completion in real shells."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.support.live import corelot_as, eventually, shell
from tests.support.needs import REPOSITORY, need

RULES = REPOSITORY / "deploy/prometheus/alerts.yml"
VARIABLES = {"$__rate_interval": "10s", "$instance": ".*", "$name": ".*"}


def program(name):
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    found = shutil.which(name, path=f"{cache}/corelot-lab/prometheus/usr/bin") or shutil.which(name)
    need(found, f"needs {name}; run tests/lab/install.sh")
    return found


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"127.0.0.1:{taken.getsockname()[1]}"


def query(address, expression):
    for name, value in VARIABLES.items():
        expression = expression.replace(name, value)
    url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
    with suppress(OSError), build_opener(ProxyHandler({})).open(url) as reply:
        return json.load(reply)["data"]["result"]
    return []


def test_each_rule_has_a_test_that_passes():
    tests = RULES.with_name("alerts_test.yml")
    subprocess.run([program("promtool"), "test", "rules", tests], check=True)
    for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]:
        assert f"alertname: {rule['alert']}" in tests.read_text()


def test_every_query_finds_data_from_a_real_agent(tmp_path):
    agent, server = free_address(), free_address()
    scrape = {"job_name": "corelot", "static_configs": [{"targets": [agent]}]}
    timing = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
    config = {"global": timing, "rule_files": [str(RULES)], "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    dashboard = json.loads((REPOSITORY / "deploy/grafana/corelot.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"][1:]:
        queries.append(re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1])
    queries += re.findall(r"\bcorelot_\w+", RULES.read_text())
    command = [program("prometheus"), f"--web.listen-address={server}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with corelot_as() as corelot, subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            corelot.apply(
                {"name": "web", "latency": {"target": "100ms", "probe": f"http://{agent}/healthz"}},
                {"name": "batch", "qos": "reclaimed"},
                {
                    "name": "busy",
                    "command": shell("sleep 2; timeout 1 sh -c 'while :; do :; done'; sleep 600"),
                },
                {"name": "broken", "command": shell("exit 1")},
                agent={"metrics": agent},
            )
            spike = 'corelot_instance_cpu_seconds_total{name="busy.0"} > 0.02 < 1.5'
            for expression in (*queries, spike):
                eventually(lambda each=expression: (each, query(server, each)), all, patience=60)
        finally:
            prometheus.kill()


COMPLETIONS = {
    "bash": """source ./script; read -a COMP_WORDS <<<"$LINE"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $(complete -p corelot | awk '{print $(NF - 1)}'); echo "${COMPREPLY[@]}" """,
    "fish": 'source script; complete --do-complete "$LINE"',
    "zsh": """cp script _corelot; zmodload zsh/zpty; zpty inner zsh -f -i
        zpty -w inner 'fpath=($PWD $fpath); autoload compinit; compinit -u -D'
        zpty -w inner 'corelot() { echo "got: $*." }'; zpty -w inner "$LINE"$'\\t'
        zpty -r inner said '*got: [a-z]*.*'; echo $said""",
}


@pytest.mark.parametrize("name", COMPLETIONS)
def test_completion(name, tmp_path):
    with (tmp_path / "script").open("w") as script:
        subprocess.run(
            [sys.executable, "-m", "corelot", "completion", name], stdout=script, check=True
        )
    for line, word in (
        ("eve", "events"),
        ("apply --dry", "--dry-run"),
        ("service unin", "uninstall"),
    ):
        env = {"LINE": f"corelot {line}", "PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
        command = [program(name), "-c", COMPLETIONS[name]]
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60
        )
        assert word in done.stdout, done
