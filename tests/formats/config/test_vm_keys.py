import pytest

from corelot.formats.config.workloads import read_workload
from corelot.formats.qemu_command import managed_command


def read(command, **keys):
    return read_workload({"name": "vm", "type": "vm", "command": command.split(), **keys})


@pytest.mark.parametrize(
    ("cpu", "invtsc", "reenlightenment", "rate"),
    [
        ("host", False, False, None),
        ("host,+invtsc", True, False, None),
        ("host,invtsc=on,tsc-frequency=2400000000", True, False, 2_400_000_000),
        ("host,invtsc=off,tsc_freq=2.4G", False, False, 2_400_000_000),
        ("host,-invtsc,hv_reenlightenment", False, True, None),
    ],
)
def test_the_command_line_says_what_the_keys_would(cpu, invtsc, reenlightenment, rate):
    vm = read(f"qemu --cpu {cpu}")
    assert (vm.constraints.invtsc, vm.guest.reenlightenment) == (invtsc, reenlightenment)
    assert vm.constraints.tsc_hz == rate


def test_guest_siblings_take_whole_cores():
    def whole(smp, **keys):
        return read(f"qemu -smp {smp}", qos="dedicated", cpu="4", **keys).request.whole_cores

    assert whole("4,threads=2")
    assert not whole("4,threads=1")
    assert not whole("4,threads=2", whole_cores=False)


@pytest.mark.parametrize(
    ("smp", "vcpus"), [("4", 4), ("cpus=2,maxcpus=8", 2), ("sockets=2,threads=2", 4), ("$(N)", 0)]
)
def test_the_vcpus_are_counted_as_qemu_does(smp, vcpus):
    assert read(f"qemu -smp {smp}").guest.vcpus == vcpus


def test_a_32_bit_qemu_gets_the_rate_for_its_own_kind_of_cpu():
    assert managed_command(["/bin/qemu-system-i386"], 5, 1000)[-1] == "i386-cpu.tsc-frequency=1000"


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"type": "service", "invtsc": True}, "invtsc: only a VM has this"),
        ({"command": ["qemu", "-daemonize"]}, "command: corelot has to stay QEMU's parent"),
        ({"command": ["qemu", "-cpu", "max,tsc-frequency=x"]}, "cannot read the TSC rate 'x'"),
        ({"command": ["qemu", "-cpu", "max,tsc-freq=2G"], "tsc_hz": "3GHz"}, "sets 2000000000"),
        ({"tsc_hz": "2.4"}, "tsc_hz: no TSC runs at 2.4 Hz"),
        ({"start_timeout": 0}, "start_timeout: a timeout must be longer than 0"),
    ],
)
def test_mistakes_name_their_key(cli, keys, complaint):
    assert (
        complaint
        in cli("plan", {"workloads": [{"name": "vm", "type": "vm", **keys}]}, status=2).err
    )


def test_a_rate_in_khz_is_pointed_out(cli):
    nodes = [{"name": "a", "machine": "cores=2", "tsc": {"hz": 2_400_000}}]
    assert "a has a TSC rate of only 2.4 MHz" in cli("plan", {"nodes": nodes}).err
