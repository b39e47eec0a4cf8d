"""libvirt's domains, under Debian's libvirtd. Each is a QEMU with no disk."""

import re
import shutil
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from corelot.model.cpuset import CpuSet
from tests.lab.kernel_view import cpus_of
from tests.lab.machine import ISOLATED, NODES, in_guests
from tests.support.live import eventually
from tests.support.needs import need

QEMU_CONF = """user = "root"
group = "root"
security_driver = "none"
stdio_handler = "file"
namespaces = []
dynamic_ownership = 0
remember_owner = 0
"""
DOMAIN = """<domain type='qemu'>
  <name>guest's one</name>
  <memory unit='MiB'>32</memory>
  <vcpu>2</vcpu>
  <iothreads>1</iothreads>
  {}
  <os><type arch='x86_64' machine='pc'>hvm</type></os>
  <cpu><topology sockets='1' cores='1' threads='2'/></cpu>
  <devices><controller type='usb' model='none'/><memballoon model='none'/></devices>
</domain>"""
NAME, OWN_PIN = "guest's one", "<cputune><vcpupin vcpu='1' cpuset='5-7,^5'/></cputune>"
HERE = "qemu:///system"
# A libvirtd with folders, a name and an identity of its own, which makes no cgroups.
OTHER_HOST = """hostname other
for folder in /run/libvirt /var/lib/libvirt /etc/libvirt; do mount -t tmpfs none $folder; done
printf '%s' "$1" 'cgroup_controllers = []' > /etc/libvirt/qemu.conf
printf '%s\\n' 'auth_unix_rw = "none"' "unix_sock_dir = \\"$2\\"" "host_uuid = \\"$3\\"" \\
    > /etc/libvirt/libvirtd.conf
exec /usr/sbin/libvirtd --pid-file "$2/pid"
"""
DEDICATED = {"name": "vm", "domain": NAME, "qos": "dedicated", "cpu": 2, "whole_cores": True}


def virsh(*words, host=HERE):
    command = ["virsh", "--quiet", "--connect", host, *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


class Libvirtd:
    def __init__(self):
        Path("/etc/libvirt").mkdir(exist_ok=True)
        Path("/etc/libvirt/qemu.conf").write_text(QEMU_CONF)
        Path("/etc/libvirt/libvirtd.conf").write_text('auth_unix_rw = "none"\n')
        # Debian's build looks its own user up, and probes every emulator that it finds.
        if "libvirt-qemu" not in Path("/etc/passwd").read_text():
            for file, rest in (("passwd", "64055:64055::/:/bin/false"), ("group", "64055:")):
                with open(f"/etc/{file}", "a") as table:
                    table.write(f"libvirt-qemu:*:{rest}\n")
        Path("/usr/bin/qemu-system-i386").unlink(missing_ok=True)
        self.start()

    def start(self):
        self.process = subprocess.Popen(["/usr/sbin/libvirtd"])
        eventually(Path("/run/libvirt/libvirt-sock").exists)
        virsh("version")

    def stop(self):
        self.process.terminate()
        self.process.wait()


@pytest.fixture
def libvirtd(machine, guest):
    need(shutil.which("libvirtd", path="/usr/sbin"), "needs libvirtd; run tests/lab/install.sh")
    with ExitStack() as stack:
        daemon = Libvirtd()
        stack.callback(daemon.stop)
        stack.callback(subprocess.run, ["virsh", f'destroy "{NAME}"; undefine "{NAME}"'])
        yield daemon


@pytest.fixture
def other_host(libvirtd):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        script = "sh", "-ec", OTHER_HOST, "sh", QEMU_CONF, folder, str(uuid.uuid4())
        daemon = stack.enter_context(subprocess.Popen(["unshare", "--mount", "--uts", *script]))
        stack.callback(daemon.terminate)
        eventually(Path(folder, "libvirt-sock").exists)
        uri = f"qemu+unix:///system?socket={folder}/libvirt-sock"
        stack.callback(subprocess.run, ["virsh", "--connect", uri, "destroy", NAME])
        yield uri


def start_domain(more=""):
    """Paused, since its firmware would spin."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(DOMAIN.format(more), file=file, flush=True)
        virsh("define", file.name)
    virsh("start", "--paused", NAME)


def qemu():
    return int(next(Path("/run/libvirt/qemu").glob("guest*.pid")).read_text())


def threads():
    """Return the CPUs of each vCPU, of the I/O thread and of the main thread."""
    found = {"main": cpus_of(qemu())}
    for folder in Path(f"/proc/{qemu()}/task").iterdir():
        if named := re.match(r"CPU (\d)|IO iothread", (folder / "comm").read_text()):
            found[named[1] or "io"] = cpus_of(int(folder.name))
    return found


def balanced(masks):
    """Without the CPUs that the kernel isolates, which a thread does not get back."""
    return {n: cpus - ISOLATED for n, cpus in masks.items()}


def memory_nodes():
    return re.search(r"Mems_allowed_list:\s*(\S+)", Path(f"/proc/{qemu()}/status").read_text())[1]


def until_pinned(corelot):
    def look():
        status = corelot.status()
        entry = status["placed"].get("vm.0", {})
        [node] = status["nodes"].values()
        own, share = CpuSet.parse(entry.get("cpus", "")), CpuSet.parse(node["pools"]["share"])
        vcpus = {str(number): CpuSet.of([cpu]) for number, cpu in enumerate(own)}
        is_up = entry.get("state") == "running" and entry["pid"] == qemu()
        return is_up and threads(), {**vcpus, "main": share, "io": share}, entry

    return eventually(look, lambda seen: seen[0] == seen[1])[2]


@in_guests("systemd", "cgroup1")
def test_a_domain_is_pinned_followed_and_restored(libvirtd, fresh, tmp_path):
    start_domain(OWN_PIN)
    before, defined = threads(), virsh("dumpxml", "--inactive", NAME)
    assert before["1"] == CpuSet.parse("6-7")
    fresh.apply({**DEDICATED, "numa_nodes": "1"})
    entry = until_pinned(fresh)
    assert (CpuSet.parse(entry["cpus"]) <= NODES[1], memory_nodes()) == (True, "1")
    assert f"vcpu='0' cpuset='{entry['vcpus'][0]['cpus']}'" in virsh("dumpxml", NAME)
    assert virsh("dumpxml", "--inactive", NAME) == defined

    fresh.launch("db", qos="dedicated", cpu=2)
    until_pinned(fresh)
    virsh("vcpupin", "--live", NAME, 0, threads()["main"])
    until_pinned(fresh)
    fresh.stop("db")
    fresh.kill_agent()
    fresh.restart_agent()
    until_pinned(fresh)
    virsh(f'destroy "{NAME}"; start --paused "{NAME}"')
    until_pinned(fresh)

    virsh("save", NAME, tmp_path / "saved")
    fresh.until("vm.0", state="gone")
    virsh("restore", "--paused", tmp_path / "saved")
    until_pinned(fresh)
    assert fresh.status()["agent"]["problems"] == []

    libvirtd.stop()
    assert "cannot be restored" in fresh("down", status=1).stderr
    libvirtd.start()
    fresh("down")
    assert balanced(threads()) == balanced(before)
    assert (memory_nodes(), "corelot" in virsh("dumpxml", NAME)) == ("0-1", False)


@in_guests("cgroup1")
def test_a_domain_migrates_away_and_back(other_host, fresh, tmp_path):
    start_domain()
    (tmp_path / "defined.xml").write_text(virsh("dumpxml", "--inactive", "--migratable", NAME))
    fresh.apply(DEDICATED)
    until_pinned(fresh)
    live = "migrate", "--live", "--migrateuri", "tcp://127.0.0.1"
    virsh(*live, "--xml", tmp_path / "defined.xml", NAME, other_host)
    assert "vcpupin" not in virsh("dumpxml", NAME, host=other_host)
    fresh.until("vm.0", state="gone")
    virsh(*live, NAME, HERE, host=other_host)
    until_pinned(fresh)
    assert fresh.status()["agent"]["problems"] == []


@in_guests("systemd")
def test_what_a_domain_cannot_have_is_said(libvirtd, fresh):
    def message(**keys):
        fresh.send(workloads=[{**DEDICATED, **keys}])
        return eventually(lambda: fresh.instance("vm.0")["message"])

    start_domain("<numatune><memory mode='strict' nodeset='0'/></numatune>")
    before = threads()
    fresh.start_agent(tsc={"hz": "2.4GHz"})
    assert "has 2 vCPUs and cpu is 4" in message(cpu=4)
    assert "corelot" not in virsh("dumpxml", NAME)
    fresh.stop("vm")
    assert "strict <numatune> for NUMA node 0" in message(numa_nodes="1")
    fresh.stop("vm")
    fresh.send(workloads=[{"name": "vm", "domain": NAME, "cpu": 1, "tsc_hz": "2.4GHz"}])
    [problem] = eventually(lambda: fresh.status()["agent"]["problems"])
    assert "<timer name='tsc' frequency='2400000000'/>" in problem
    assert set(threads().values()) == {fresh.cpus("vm.0")}
    virsh("iothreaddel", "--live", NAME, 1)
    del before["io"]
    fresh.stop("vm")
    assert balanced(threads()) == balanced(before)
