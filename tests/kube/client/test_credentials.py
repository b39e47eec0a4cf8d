import asyncio
import base64
import json
import shutil
import subprocess

import pytest

from corelot.kube.client import credentials
from corelot.model.errors import InputError
from tests.support.needs import need


@pytest.fixture
def pem(tmp_path):
    need(shutil.which("openssl"), "needs openssl")
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    command += " -subj /CN=me -keyout key -out ca.crt"
    subprocess.run(["openssl", *command.split()], cwd=tmp_path, capture_output=True, check=True)
    return (tmp_path / "ca.crt").read_bytes()


@pytest.fixture
def load(tmp_path):
    def load_with(user, **cluster):
        document = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
            "clusters": [{"name": "k", "cluster": {"server": "https://127.0.0.1:1", **cluster}}],
            "users": [{"name": "u", "user": user}],
        }
        (tmp_path / "config").write_text(json.dumps(document))
        return asyncio.run(credentials.load_credentials(tmp_path / "config"))

    return load_with


def header(found):
    return asyncio.run(found.authorization())


def test_certificates_come_from_data_or_from_files_beside_the_config(load, pem):
    user = {"client-certificate-data": base64.b64encode(pem).decode(), "client-key": "key"}
    found = load(user, **{"certificate-authority": "ca.crt"})
    assert (len(found.tls.get_ca_certs()), found.tls.check_hostname, header(found)) == (1, True, "")
    with pytest.raises(InputError, match="name working credentials"):
        load({**user, "client-key": "ca.crt"})
    with pytest.raises(InputError, match="absent: No such file"):
        load({**user, "client-key": "absent"})


def test_a_pods_token_is_read_again_when_it_may_have_been_rotated(tmp_path, monkeypatch, pem):
    monkeypatch.setattr(credentials, "_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")
    (tmp_path / "token").write_text("old\n")
    found = asyncio.run(credentials.load_credentials(None))
    (tmp_path / "token").write_text("new\n")
    assert (found.server, header(found)) == ("https://[::1]:1", "Bearer old")
    monkeypatch.setattr(credentials, "_REREAD_SECONDS", 0)
    assert header(found) == "Bearer new"


def test_an_exec_plugin_gives_the_token(load):
    version = "client.authentication.k8s.io/v1"
    reply = json.dumps(
        {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "made"}}
    )
    assert (
        header(load({"exec": {"apiVersion": version, "command": "echo", "args": [reply]}}))
        == "Bearer made"
    )


def test_a_context_that_leads_nowhere_is_named(tmp_path):
    (tmp_path / "config").write_text("current-context: gone\ncontexts: []\n")
    with pytest.raises(InputError, match="config:2: contexts: none is called 'gone'"):
        asyncio.run(credentials.load_credentials(tmp_path / "config"))


def test_of_several_files_the_first_that_has_an_entry_gives_it(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/token").write_text("beside")
    (tmp_path / "one").write_text("clusters: [{name: k, cluster: {server: 'https://first'}}]")
    (tmp_path / "other/two").write_text(
        "current-context: c\ncontexts: [{name: c, context: {cluster: k, user: u}}]\n"
        "clusters: [{name: k, cluster: {server: 'https://second'}}]\n"
        "users: [{name: u, user: {tokenFile: token}}]\n"
    )
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent:{tmp_path}/one:{tmp_path}/other/two")
    found = asyncio.run(credentials.load_credentials(None))
    assert (found.server, header(found)) == ("https://first", "Bearer beside")


def test_an_exec_plugin_gives_a_certificate(load, pem, tmp_path):
    version = "client.authentication.k8s.io/v1"

    def plugin(key):
        status = {"clientCertificateData": pem.decode(), "clientKeyData": key}
        reply = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
        return {"exec": {"apiVersion": version, "command": "echo", "args": [reply]}}

    assert header(load(plugin((tmp_path / "key").read_text()))) == ""
    with pytest.raises(InputError, match="name working credentials"):
        load(plugin("no key"))


def test_a_password_becomes_basic_authentication_unless_there_is_a_token(load, tmp_path):
    (tmp_path / "token").write_text("t")
    assert header(load({"username": "a", "password": "b", "tokenFile": "token"})) == "Bearer t"
    assert header(load({"username": "a", "password": "b"})) == "Basic YTpi"


def test_the_kubeconfig_variable_goes_before_the_pods_account(load, tmp_path, monkeypatch):
    load({"token": "mine"})
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    assert header(asyncio.run(credentials.load_credentials(None))) == "Bearer mine"
