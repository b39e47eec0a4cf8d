#!/bin/bash
# Run a command as root in a throwaway guest, and pass on its output and exit status.
#
#   boot.sh cgroup1|cgroup2|systemd COMMAND [ARGUMENT]...
#
# The guest has two NUMA nodes of 1 GiB, with CPUs 0-5 and 6-11; siblings are adjacent. It sees
# this machine's files and starts in the current folder, but none of its writes reach them. It
# has no network. Files must not change while it runs. GUEST_DEVICES adds arguments for QEMU, one a
# line. GUEST_LINUX=6.12 boots that kernel in place of Debian's default one.
#
# The systemd guest is a tuned server. Node 1 also has CPUs 12-15, which the kernel isolates, and
# the network card eth1. The node of eth0 is not known. Neither card is connected.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
boot_seconds=120 total_seconds=1800

die() {
    echo "boot.sh: $1" >&2
    exit 125
}

console() {
    sed '/Call Trace/q' "$job/console" | tail -n 20
}

kind=$1
shift
kernel=$(bash "$here/kernel.sh" find) || die "there is no kernel; run tests/lab/install.sh"

job=$(mktemp -d)
qemu=''
trap '[ -z "$qemu" ] || kill "$qemu" 2>/dev/null || true; wait; rm -rf "$job"' EXIT
trap 'exit 130' INT TERM
cp "$here/init.sh" "$job"
touch "$job/output"
printf 'cd %q && exec env -i %s' "$PWD" "$(printf '%q ' "PATH=$PATH" LANG=C.UTF-8 "$@")" \
    >"$job/command"

# Emulated, since few CI machines have KVM, and on one thread, since several can hang. With an
# AMD model the emulator offers no siblings.
machine=(-accel tcg,thread=single -cpu Westmere -m 2G)
for node in 0 1; do
    machine+=(-object "memory-backend-ram,id=ram$node,size=1G")
    machine+=(-numa "node,nodeid=$node,memdev=ram$node" -numa "cpu,node-id=$node,socket-id=$node")
done
shared=local,security_model=none,multidevs=remap
machine+=(-virtfs "$shared,mount_tag=root,path=/,readonly=on")
machine+=(-virtfs "$shared,mount_tag=job,path=${job//,/,,}")
[ -z "${GUEST_DEVICES-}" ] || mapfile -t devices <<<"$GUEST_DEVICES"
# The watchdogs are off because a busy host stalls the guest's CPUs for seconds.
arguments="corelot_lab=$kind console=ttyS0 quiet panic=-1 mitigations=off nowatchdog no_timer_check"
arguments+=" tsc=reliable cryptomgr.notests rcupdate.rcu_cpu_stall_suppress=1"
# With fixed addresses, the emulator translates Python once and not for every process.
arguments+=" norandmaps"
if [ "$kind" = systemd ]; then
    machine+=(-smp 16,sockets=3,cores=3,threads=2,maxcpus=18 -numa cpu,node-id=1,socket-id=2)
    devices+=(-device virtio-net-pci,romfile= -device pxb-pcie,id=far,bus_nr=128,numa_node=1)
    devices+=(-device pcie-root-port,id=riser,bus=far -device virtio-net-pci,bus=riser,romfile=)
    arguments+=" isolcpus=12-15"
else
    machine+=(-smp sockets=2,cores=3,threads=2)
fi

boot() {
    timeout --foreground --kill-after 5 $total_seconds qemu-system-x86_64 "${machine[@]}" \
        -machine q35,sata=off,smbus=off -nodefaults -no-reboot -display none \
        -device virtio-rng-pci -serial "file:$job/console" "${devices[@]}" \
        -kernel "$kernel/vmlinuz" -initrd "$kernel/initramfs" -append "$arguments" </dev/null &
    qemu=$!
    local deadline=$((SECONDS + boot_seconds))
    while [ ! -e "$job/booted" ] && kill -0 "$qemu" 2>/dev/null; do
        ((SECONDS < deadline)) || kill "$qemu"
        sleep 0.2
    done
    [ -e "$job/booted" ]
}

# A boot can hang, or get a wrong clock. Trying again is safe, since the command has not started.
boot || boot || boot || die "the guest does not boot: $(console)"
tail -c +1 -s 0.1 -f --pid "$qemu" "$job/output" &
wait
qemu=''
[ -s "$job/status" ] || die "the guest stopped before the command: $(console)"
exit "$(cat "$job/status")"
