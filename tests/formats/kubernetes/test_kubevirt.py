import pytest

GHZ_2_0, GHZ_2_4 = 2_000_000_000, 2_400_000_000
RATE, SCALABLE = (f"cpu-timer.node.kubevirt.io/tsc-{key}" for key in ("frequency", "scalable"))
GIVES = "scheduling.node.kubevirt.io/tsc-frequency-"
INVTSC = {"cpu": {"features": [{"name": "invtsc"}]}}
REENLIGHTENED = {"features": {"hyperv": {"reenlightenment": {}}}}


def node(name, hz=None, labels=()):
    labels = {"kubevirt.io/schedulable": "true", **({RATE: str(hz)} if hz else {}), **dict(labels)}
    status = {"allocatable": {"cpu": "16", "memory": "64Gi", "hugepages-1Gi": "8Gi"}}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}


def kubevirt(kind, spec, **more):
    return {
        "apiVersion": "kubevirt.io/v1",
        "kind": kind,
        "metadata": {"name": "vm"},
        "spec": spec,
        **more,
    }


def vm(domain=INVTSC, **spec):
    return kubevirt("VirtualMachine", {"template": {"spec": {"domain": domain}}, **spec})


def vmi(domain=INVTSC, **status):
    return kubevirt("VirtualMachineInstance", {"domain": domain}, status=status)


def launcher(name, on, cpu):
    owner = {"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance", "name": "vm"}
    container = {"name": "compute", "resources": {"requests": {"cpu": cpu}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "ownerReferences": [{**owner, "controller": True}]},
        "spec": {"nodeName": on, "containers": [container]},
    }


def listed(*items):
    return {"apiVersion": "v1", "kind": "List", "items": items}


@pytest.mark.parametrize("how", ["label", "cordon"])
def test_an_unschedulable_node_does_not_set_the_rate(plan, how):
    slow = node("slow", GHZ_2_0, {"kubevirt.io/schedulable": "false"} if how == "label" else {})
    slow["spec"] = {"unschedulable": how == "cordon"}
    own = {"workloads": [{"name": "own", "type": "vm", "invtsc": True}]}
    placed = plan(listed(slow, node("worker", GHZ_2_4), vm()), own)["placed"]
    assert [(each["node"], each["tsc_hz"]) for each in placed.values()] == [("worker", GHZ_2_4)] * 2


@pytest.mark.parametrize(
    ("domain", "has_rate"),
    [
        ({"cpu": {"features": [{"name": "invtsc", "policy": "force"}]}}, True),
        ({"cpu": {"features": [{"name": "invtsc", "policy": "optional"}]}}, False),
        ({"cpu": {"features": [{"name": "pcid"}]}}, False),
        (REENLIGHTENED, True),
        ({"features": {"hyperv": {"reenlightenment": {"enabled": False}}}}, False),
    ],
)
def test_who_needs_a_rate(plan, domain, has_rate):
    assert ("tsc_hz" in plan(listed(node("a", GHZ_2_4), vm(domain)))["placed"]["vm"]) == has_rate


def test_with_no_valid_rate_reenlightenment_starts_and_is_not_migratable(plan, cli):
    cluster = listed(node("a", "fast"), node("b"), vm(REENLIGHTENED))
    assert plan(cluster)["placed"]["vm"]["migratable"] is False
    assert "is no rate in Hz, so their TSC is not known: a" in cli("plan", cluster).err


def test_kubevirts_configured_rate_wins(plan):
    rate = {"developerConfiguration": {"minimumClusterTSCFrequency": GHZ_2_0}}
    hosts = node("fixed", GHZ_2_4), node("scales", GHZ_2_4, {SCALABLE: "true"})
    placed = plan(listed(*hosts, vm(), kubevirt("KubeVirt", {"configuration": rate})))["placed"]
    assert (placed["vm"]["node"], placed["vm"]["tsc_hz"]) == ("scales", GHZ_2_0)


def test_a_vm_its_instance_and_its_pod_are_one_and_keep_the_recorded_rate(plan):
    recorded = GHZ_2_4 - 3000
    instance = vmi(phase="Running", nodeName="a", topologyHints={"tscFrequency": recorded})
    hosts = node("a", GHZ_2_4), node("slow", GHZ_2_0), node("b", GHZ_2_4 + 2000)
    cluster = listed(*hosts, vm(running=True), instance, launcher("virt-launcher", "a", "1500m"))
    found = plan(cluster, "--drain", "a")
    assert {n: (e["node"], e["tsc_hz"]) for n, e in found["placed"].items()} == {
        "vm": ("b", recorded)
    }
    assert found["stats"]["cpu"]["used"] == 1.5


@pytest.mark.parametrize(
    "instance",
    [
        vmi(REENLIGHTENED, nodeName="a"),
        vmi({}, nodeName="a", conditions=[{"type": "LiveMigratable", "status": "False"}]),
    ],
)
def test_a_drain_leaves_what_kubevirt_would_not_migrate(plan, instance):
    found = plan(listed(node("a", GHZ_2_4), node("b", GHZ_2_4), instance), "--drain", "a", status=1)
    assert found["unplaced"]["vm"]["reason"] == "not_migratable"


@pytest.mark.parametrize(
    "spec",
    [{"running": False}, *({"runStrategy": each} for each in ("Halted", "Once", "RerunOnFailure"))],
)
def test_a_stopped_vm_takes_nothing(plan, spec):
    assert plan(listed(node("a", GHZ_2_4), vm(**spec), vmi(phase="Succeeded")))["placed"] == {}


@pytest.mark.parametrize(
    ("domain", "qos", "cpu", "memory"),
    [
        ({"cpu": {"sockets": 2, "cores": 2}, "memory": {"guest": "2Gi"}}, "shared", 0.4, 2),
        ({"resources": {"requests": {"cpu": "2", "memory": "1Gi"}}}, "shared", 2, 1),
        ({"cpu": {"cores": 2, "threads": 2, "dedicatedCpuPlacement": True}}, "dedicated", 4, 0),
        (
            {"cpu": {"dedicatedCpuPlacement": True, "isolateEmulatorThread": True}},
            "dedicated",
            2,
            0,
        ),
        ({"memory": {"guest": "2Gi", "hugepages": {"pageSize": "1Gi"}}}, "shared", 0.1, 0),
    ],
)
def test_what_a_domain_takes(plan, domain, qos, cpu, memory):
    found = plan(listed(node("a"), vm(domain)))
    assert found["placed"]["vm"]["qos"] == qos
    assert [found["stats"][kind]["used"] for kind in ("cpu", "memory")] == [cpu, memory << 30]


def test_labels_that_should_change_are_reported(plan):
    stale = {SCALABLE: "true", f"{GIVES}{GHZ_2_4}": "true"}
    instance = vmi(nodeName="b", topologyHints={"tscFrequency": GHZ_2_4})
    found = plan(listed(node("a", GHZ_2_0, stale), node("b", GHZ_2_4), instance))["nodes"]["a"]
    assert found["tsc_labels"] == {"add": [f"{GIVES}{GHZ_2_0}"], "remove": [f"{GIVES}{GHZ_2_4}"]}


def test_oddities_of_a_dump_do_not_stop_the_plan(plan):
    namesake = {**launcher("vm", "a", "1"), "metadata": {"name": "vm"}}
    instance = vmi(nodeName="a", topologyHints={"tscFrequency": 0})
    placed = plan(listed(node("a"), instance, namesake))["placed"]
    assert (sorted(placed), placed["vm:vm"]["migratable"]) == (["vm", "vm:vm"], False)


def test_it_needs_the_cpu_model_of_its_launcher(plan):
    pod = launcher("virt-launcher", "a", "1")
    pod["spec"]["nodeSelector"] = {"cpu-model.node.kubevirt.io/EPYC": "true"}
    cluster = listed(node("a"), node("b"), vmi({}, nodeName="a"), pod)
    assert plan(cluster, "--drain", "a", status=1)["unplaced"]["vm"]["reason"] == "selector"


def test_libvirt_xml_has_the_vcpus_of_the_domain(cli):
    cpu = {"cores": 4, "dedicatedCpuPlacement": True, "isolateEmulatorThread": True}
    xml = cli("plan", listed(node("a"), vm({"cpu": cpu})), "--libvirt", "vm").out
    assert (xml.count("<vcpupin"), xml.count('<emulatorpin cpuset="5"')) == (4, 1)


def test_a_mistake_names_its_field(cli):
    printed = cli("plan", listed(node("a"), vm({"cpu": {"cores": "many"}})), status=2)
    assert "items[1].spec.template.spec.domain.cpu.cores: 'many'" in printed.err
