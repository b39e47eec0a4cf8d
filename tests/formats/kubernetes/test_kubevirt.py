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


DEDICATED = {"dedicatedCpuPlacement": True}
WITH_EMULATOR = {**DEDICATED, "isolateEmulatorThread": True}
IO_POOL = {"ioThreadsPolicy": "supplementalPool", "ioThreads": {"supplementalPoolThreadCount": 3}}
PARITY = {"annotations": {"alpha.kubevirt.io/EmulatorThreadCompleteToEvenParity": ""}}
GUEST = {"memory": {"guest": "2Gi"}}


@pytest.mark.parametrize(
    ("domain", "qos", "cpu", "mebibytes"),
    [
        ({"cpu": {"sockets": 2, "cores": 2}, **GUEST}, "shared", 0.4, 2048 + 296),
        ({"resources": {"requests": {"cpu": "2", "memory": "1Gi"}}}, "shared", 2, 1024 + 278),
        ({"resources": {"overcommitGuestOverhead": True}, **GUEST}, "shared", 0.1, 2048),
        ({"cpu": {"cores": 2, "threads": 2, **DEDICATED}}, "dedicated", 4, 392),
        ({"cpu": WITH_EMULATOR}, "dedicated", 2, 368),
        ({"cpu": {"cores": 2, **WITH_EMULATOR}, **IO_POOL}, "dedicated", 6, 376),
        ({"memory": {"guest": "2Gi", "hugepages": {"pageSize": "1Gi"}}}, "shared", 0.1, 272),
        ({"devices": {"interfaces": [{"sriov": {}}], "tpm": {}}}, "shared", 0.1, 268 + 1077),
    ],
)
def test_what_a_domain_takes(plan, domain, qos, cpu, mebibytes):
    found = plan(listed(node("a"), vm(domain)))
    assert found["placed"]["vm"]["qos"] == qos
    assert [found["stats"][kind]["used"] for kind in ("cpu", "memory")] == [cpu, mebibytes << 20]


@pytest.mark.parametrize(("cores", "cpus"), [(8, 10), (7, 8)])
def test_even_parity_is_asked_for_by_the_vm_or_by_kubevirt(plan, cores, cpus):
    instance = vmi({"cpu": {"cores": cores, **WITH_EMULATOR}})
    gate = {"configuration": {"developerConfiguration": {"featureGates": ["AlignCPUs"]}}}
    asking = {"metadata": {"name": "vm", **PARITY}}
    for objects in ([instance | asking], [instance, kubevirt("KubeVirt", gate) | asking]):
        assert plan(listed(node("a"), *objects))["stats"]["cpu"]["used"] == cpus


def test_the_allocation_ratio_counts(plan):
    config = {"configuration": {"developerConfiguration": {"cpuAllocationRatio": 1}}}
    objects = listed(node("a"), kubevirt("KubeVirt", config), vmi({"cpu": {"cores": 32}}))
    assert plan(objects, status=1)["unplaced"]["vm"]["reason"] == "cpu"


def test_a_dedicated_vm_stays_dedicated_beside_its_launchers_sidecar(plan):
    its_pod = launcher("virt-launcher", "a", "4")
    its_pod["spec"]["containers"] += [{"name": "log", "resources": {"requests": {"cpu": "5m"}}}]
    instance = vmi({"cpu": {"cores": 4, **DEDICATED}}, nodeName="a")
    found = plan(listed(node("a"), instance, its_pod))["placed"]["vm"]
    assert (found["pool"], found["cpus"]) == ("dedicated", "1-4")


def test_a_vm_with_a_resource_claim_is_not_placed(plan):
    instance = kubevirt("VirtualMachineInstance", {"domain": {}, "resourceClaims": [{"name": "g"}]})
    assert plan(listed(node("a"), instance), status=1)["unplaced"]["vm"]["reason"] == "unsupported"


def test_pools_and_replica_sets_are_planned_for_what_they_lack(plan):
    pool = kubevirt("VirtualMachinePool", {"replicas": 3, "virtualMachineTemplate": vm({})})
    pool |= {"apiVersion": "pool.kubevirt.io/v1alpha1", "metadata": {"name": "pool"}}
    owner = {"kind": "VirtualMachinePool", "name": "pool"}
    made = vm({}) | {"metadata": {"name": "pool-0", "ownerReferences": [owner]}}
    replicas = kubevirt("VirtualMachineInstanceReplicaSet", {"replicas": 2, **vm({})["spec"]})
    placed = plan(listed(node("a"), pool, made, replicas))["placed"]
    assert sorted(placed) == ["pool-0", "pool.1", "pool.2", "vm.0", "vm.1"]


def test_a_halted_vm_gets_a_note(cli):
    assert "left out: vm" in cli("plan", listed(node("a"), vm(runStrategy="Halted"))).err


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
