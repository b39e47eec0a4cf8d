# Process 1 of the guest: set up its kind of machine, run the job, and power off.
# The kernel passes corelot_lab on from its command line.
grep -q corelot_lab= /proc/cmdline || { echo "this runs only in the guest" >&2; exit 1; }
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
busybox=/run/lab/busybox job=/run/lab/job

# On a busy host the kernel can misjudge the TSC's rate, and every timeout would come early.
keeps_time() {
    drift=$(($($busybox date +%s) - $($busybox cat /sys/class/rtc/rtc0/since_epoch)))
    [ "${drift#-}" -le 3 ] || { echo "the clock is $drift s off" >&2; return 1; }
}

run_job() {
    keeps_time || $busybox poweroff -f
    : >$job/booted
    bash $job/command </dev/null >>$job/output 2>&1
    echo $? >$job/status
    $busybox poweroff -f
}

mount_cgroup1() {
    mount -t tmpfs -o mode=755 cgroups /sys/fs/cgroup
    for controllers in cpuset cpu,cpuacct memory freezer blkio; do
        mkdir /sys/fs/cgroup/$controllers
        mount -t cgroup -o $controllers cgroup /sys/fs/cgroup/$controllers
    done
}

start_systemd() {
    # Empty unit folders and bare targets, so that none of the host's services start.
    for units in /etc/systemd/system /lib/systemd/system/*.target.wants; do
        mount -t tmpfs -o mode=755 units "$units"
    done
    cd /etc/systemd/system
    for unit in sysinit.target basic.target job.service; do
        printf '[Unit]\nDefaultDependencies=no\n' >$unit
    done
    printf 'Wants=dbus.socket dbus.service\nAfter=dbus.service\n[Service]\n' >>job.service
    echo "ExecStart=$busybox sh $job/init.sh job" >>job.service
    exec /lib/systemd/systemd --unit=job.service
}

[ "$1" != job ] || run_job
ln -s /proc/self/fd /dev/fd
$busybox hostname guest
$busybox ip link set lo up
echo 'tester:*:4242:4242::/:/bin/sh' >>/etc/passwd
echo 'tester:*:4242:' >>/etc/group
case $corelot_lab in
    cgroup1) mount_cgroup1 ;;
    cgroup2) mount -t cgroup2 cgroup2 /sys/fs/cgroup ;;
    systemd) start_systemd ;;
esac
run_job
