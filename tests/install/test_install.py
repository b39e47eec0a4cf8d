"""corelot as a user gets it: installed into a new environment, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import REPOSITORY, need

pytestmark = pytest.mark.timeout(600)

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "corelot-lab")
KUBECONFIG = """
current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: u, user: {exec: {apiVersion: client.authentication.k8s.io/v1, command: absent}}}]
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source archive, which so is tried too."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, REPOSITORY], check=True)
    [built] = folder.glob("*.whl")
    return built.as_uri()


@pytest.fixture
def git():
    """This has what is committed, and no more."""
    need((REPOSITORY / ".git").exists(), "needs a git checkout")
    return REPOSITORY.as_uri().replace("file://", "git+file://localhost")  # Older pips want a host.


def interpreter(version):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    prefix = CACHE / f"python-{version}"
    if not (prefix / "bin/python").exists():
        need(shutil.which("micromamba"), f"needs micromamba to get Python {version}")
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", prefix, f"python={version}"], check=True)
    return prefix / "bin/python"


@pytest.mark.parametrize("extras", ["", "[grpc,kube]"])
@pytest.mark.parametrize("version", ["3.11", "3.13"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs(request, tmp_path, source, version, extras):
    requirement = f"corelot{extras} @ {request.getfixturevalue(source)}"
    subprocess.run([interpreter(version), "-m", "venv", tmp_path / "venv"], check=True)
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    env = {**os.environ, "CORELOT_HOME": str(tmp_path / "home"), "DEMO_SECONDS": "0.2"}
    env.pop("PYTHONPATH", None)

    def run(program, *arguments, status=0):
        command = [tmp_path / "venv/bin" / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert status in (None, done.returncode), done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    run("pip", "install", "--quiet", "--only-binary=:all:", "--no-binary=corelot", requirement)
    where = "import corelot, importlib.resources as r; print(r.files(corelot) / 'py.typed')"
    assert Path(run("python", "-c", where).strip()) in set(tmp_path.glob("venv/**/py.typed"))
    assert "corelot why db" in run("python", "examples/demo/demo.py")

    cluster = "examples/cluster/nodes.yaml", "examples/cluster/workloads.yaml"
    assert "db.1" in json.loads(run("corelot", "plan", *cluster, "--json", "--html=p"))["placed"]
    assert "db.1" in (tmp_path / "p").read_text()
    assert "DaemonSet" in run("corelot", "kube", "manifests", "--image", "example")

    # With the extras these get as far as their bad argument.
    (tmp_path / "config").write_text(KUBECONFIG)
    for command, extra in (
        (["kube", "agent", "--kubeconfig", "absent"], "kube"),
        (["plan", "--cluster", "--kubeconfig", "config"], "kube"),
        (["advisor", "socket", "--machine", "absent"], "grpc"),
    ):
        said = run("corelot", *command, status=None)
        assert (f"corelot[{extra}]" in said, "absent" in said) == (not extras, bool(extras)), said
