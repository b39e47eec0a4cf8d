"""Real etcd and kube-apiserver on loopback, with RBAC, and a small client for the tests."""

import base64
import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from tests.support.live import eventually
from tests.support.needs import need

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "corelot-lab")
PROGRAMS = CACHE / "kubernetes/bin"
SERVICE_IP = "10.0.2.97"  # The first of the range. A guest's network leads it to the server.
MERGE = "application/merge-patch+json"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class ControlPlane(ExitStack):
    def __init__(self, *server_flags, with_controllers=False):
        need((PROGRAMS / "kube-apiserver").exists(), "needs kube-apiserver; run `make test-lab`")
        need(shutil.which("openssl"), "needs openssl")
        super().__init__()
        self._flags, self._port, self._token = server_flags, free_port(), secrets.token_hex(16)
        self.server, self.etcd = (
            f"https://127.0.0.1:{self._port}",
            f"http://127.0.0.1:{free_port()}",
        )
        self.processes, self._with_controllers = {}, with_controllers

    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="corelot-test-")))
        try:
            self._boot()
        except BaseException:
            self.close()
            raise
        return self

    def start(self, program, *arguments):
        """The empty environment hides any cluster that the user may have."""
        with (self.folder / f"{program}.log").open("a") as log:
            process = subprocess.Popen(
                [PROGRAMS / program, *map(str, arguments)],
                env={},
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        self.processes[program] = process
        return process

    def stop(self, program):
        self.processes[program].kill()
        self.processes[program].wait()

    def start_server(self):
        self.start(
            "kube-apiserver",
            *("--etcd-servers", self.etcd, "--secure-port", self._port),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key"),
            *("--authorization-mode=RBAC", "--anonymous-auth=false", "--token-auth-file=tokens"),
            *("--service-account-issuer", self.server, "--service-account-key-file=accounts.key"),
            *("--service-account-signing-key-file=accounts.key", "--allow-privileged"),
            *("--service-cluster-ip-range=10.0.2.96/28", "--endpoint-reconciler-type=none"),
            # No controller lifts a new node's taint, and mostly none makes accounts.
            "--disable-admission-plugins=TaintNodesByCondition,StorageObjectInUseProtection",
            *["--disable-admission-plugins=ServiceAccount"] * (not self._with_controllers),
            *self._flags,
        )
        eventually(lambda: self._answers("/readyz"), patience=120)
        eventually(lambda: self._answers("/api/v1/namespaces/default"))

    def start_kube_scheduler(self, *flags):
        kubeconfig = self.kubeconfig_with(self._token + "s", "kube-scheduler")
        arguments = "--kubeconfig", kubeconfig, "--secure-port=0", "--leader-elect=false"
        return self.start("kube-scheduler", *arguments, *flags)

    def request(self, method, path, body=None, kind="application/json", *, token=None):
        headers = {"Authorization": f"Bearer {token or self._token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.server + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=60) as reply:
                text = reply.read()
        except urllib.error.HTTPError as error:
            with error:
                raise RefusedError(error.code, error.read().decode()) from None
        return json.loads(text) if text.startswith(b"{") else text

    def get(self, path):
        return self.request("GET", path)

    def first_change(self, path, version):
        """Wait until an object under a path changes."""
        url = f"{self.server}{path}?watch=true&resourceVersion={version}"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {self._token}"})
        with self._opener.open(request, timeout=120) as reply:
            reply.readline()

    def kubectl(self, *arguments, text=None):
        command = [
            PROGRAMS / "kubectl",
            "--kubeconfig",
            self.kubeconfig,
            "--cache-dir",
            self.folder,
            *arguments,
        ]
        done = subprocess.run(command, input=text, capture_output=True, text=True, env={})
        assert done.returncode == 0, done.stderr
        return done.stdout

    def kubeconfig_of(self, namespace, account, bound_to=None):
        """Return a file for a service account. `bound_to` is a pod, whose node the token names."""
        spec = (
            {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": bound_to}}
            if bound_to
            else {}
        )
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        token = self.request("POST", path, {"spec": spec})["status"]["token"]
        return self.kubeconfig_with(token, f"{account}-{bound_to}")

    def kubeconfig_with(self, token, name, server=None):
        authority = base64.b64encode((self.folder / "tls.crt").read_bytes()).decode()
        cluster = {"server": server or self.server, "certificate-authority-data": authority}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(document))
        return path

    def _boot(self):
        certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab"
        certificate += f" -addext subjectAltName=IP:127.0.0.1,IP:{SERVICE_IP}"
        certificate += " -keyout tls.key -out tls.crt"
        for command in certificate, "ecparam -name prime256v1 -genkey -noout -out accounts.key":
            subprocess.run(
                ["openssl", *command.split()], cwd=self.folder, capture_output=True, check=True
            )
        users = f"{self._token},admin,0,system:masters\n{self._token}s,system:kube-scheduler,1\n"
        (self.folder / "tokens").write_text(users)
        self.kubeconfig = self.kubeconfig_with(self._token, "admin")
        trust = ssl.create_default_context(cafile=self.folder / "tls.crt")
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        peer = f"http://127.0.0.1:{free_port()}"
        self.start(
            "etcd",
            *(
                "--data-dir=etcd",
                "--listen-client-urls",
                self.etcd,
                "--advertise-client-urls",
                self.etcd,
            ),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            f"--initial-cluster=default={peer}",
        )
        self.start_server()
        if self._with_controllers:
            self.start(
                "kube-controller-manager",
                *("--kubeconfig", self.kubeconfig, "--secure-port=0", "--leader-elect=false"),
                *("--root-ca-file=tls.crt", "--service-account-private-key-file=accounts.key"),
                "--controllers=*,-node-lifecycle-controller",
                f"--flex-volume-plugin-dir={self.folder}/volume-plugins",
            )

    def _answers(self, path):
        assert self.processes["kube-apiserver"].poll() is None, (
            self.folder / "kube-apiserver.log"
        ).read_text()[-2000:]
        try:
            return bool(self.get(path))
        except (OSError, RefusedError):
            return False


class RefusedError(Exception):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text}")
        self.status = status
