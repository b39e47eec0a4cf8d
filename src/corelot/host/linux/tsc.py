"""This host's TSC rate. The kernel measures it anew at each boot, so it is never stored."""

import fcntl
import os
import subprocess
from contextlib import ExitStack
from functools import cache

from corelot.host.checks import TscDiscovery
from corelot.model.errors import CorelotError, explain
from corelot.model.tsc import KHZ, Tsc

_KVM = "/dev/kvm"
_CREATE_VM, _CHECK_EXTENSION, _CREATE_VCPU, _GET_TSC_KHZ = 0xAE01, 0xAE03, 0xAE41, 0xAEA3
_CAP_TSC_CONTROL = 60
_INVARIANT = {"constant_tsc", "nonstop_tsc"}
# Named outright, since the user's default connection may be to another host.
_VIRSH = "virsh", "--readonly", "--connect", "qemu:///system", "capabilities"
_VIRSH_SECONDS = 5


@cache
def discover() -> TscDiscovery:
    if not set(_first_cpu().split()) >= _INVARIANT:
        return TscDiscovery(None, "this CPU has no invariant TSC")
    failures = []
    for source, ask in (("KVM", _from_kvm), ("libvirt", _from_libvirt)):
        try:
            return TscDiscovery(ask(), source)
        except OSError as error:
            failures.append(explain(error))
        except CorelotError as error:
            failures.append(str(error))
    return TscDiscovery(None, "; ".join(failures))


def _first_cpu() -> str:
    try:
        with open("/proc/cpuinfo") as stream:  # In full it takes a call to every CPU.
            return next((line for line in stream if line.startswith("flags")), "")
    except OSError:
        return ""


def _from_kvm() -> Tsc:
    """Ask a vCPU that never runs."""
    with ExitStack() as stack:

        def closed_later(descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        kvm = closed_later(os.open(_KVM, os.O_RDWR | os.O_CLOEXEC))
        try:
            vm = closed_later(fcntl.ioctl(kvm, _CREATE_VM, 0))
            khz = fcntl.ioctl(closed_later(fcntl.ioctl(vm, _CREATE_VCPU, 0)), _GET_TSC_KHZ, 0)
            scalable = fcntl.ioctl(kvm, _CHECK_EXTENSION, _CAP_TSC_CONTROL) != 0
        except OSError as error:
            raise OSError(error.errno, error.strerror, _KVM) from None
    if khz <= 0:
        raise CorelotError("KVM reports no rate")
    return Tsc(khz * KHZ, scalable)


def _from_libvirt() -> Tsc:
    from corelot.formats.topology.libvirt_capabilities import (
        Capabilities,  # It loads the XML parser.
    )

    try:
        reply = subprocess.run(
            _VIRSH, stdin=subprocess.DEVNULL, capture_output=True, timeout=_VIRSH_SECONDS
        )
    except FileNotFoundError:
        raise CorelotError("virsh is not installed") from None
    except subprocess.TimeoutExpired:
        raise CorelotError("libvirt does not answer") from None
    if reply.returncode:
        raise CorelotError("virsh cannot reach libvirt")
    if not (found := Capabilities(reply.stdout.decode(errors="replace"), "virsh").tsc()):
        raise CorelotError("libvirt reports no rate")
    return found
