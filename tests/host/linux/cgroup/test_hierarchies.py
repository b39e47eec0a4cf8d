from corelot.host.linux.cgroup.hierarchies import UNIFIED, Hierarchy, parse_hierarchies


def test_controllers_mounted_together_and_a_containers_part_of_the_tree():
    mounts = (
        "30 25 0:26 /docker/x /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup x rw,cpu,cpuacct\n"
        "31 25 0:27 /elsewhere /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "32 25 0:28 / /mnt/my\\040groups rw - cgroup2 none rw\n"
        "33 25 8:1 / / rw - ext4 /dev/sda1 rw"
    )
    found = parse_hierarchies(mounts, "3:cpu,cpuacct:/docker/x/job\n2:memory:/docker/x\n0::/a:b")
    together = Hierarchy("/sys/fs/cgroup/cpu,cpuacct", "/sys/fs/cgroup/cpu,cpuacct/job")
    assert found == {
        "cpu": together,
        "cpuacct": together,
        UNIFIED: Hierarchy("/mnt/my groups", "/mnt/my groups/a:b"),
    }
