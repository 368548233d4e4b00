"""Seeded clusters and pods. Each scenario has nodes of its own, so many can share a cluster."""

import random

from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.publish import slices
from dra_driver.demo import objects
from dra_driver.kube import withheld
from dra_driver.model import (
    ATTRIBUTES,
    DRIVER,
    NUMA_NODE,
    PCIE_ROOT,
    WITHHELD_ANNOTATION,
    Condition,
    Conditions,
    Device,
    DeviceState,
    Group,
    Reason,
)

GPUS = "gpu.example.com"
NIC = f'device.attributes["{DRIVER}"]'
STANDARD = 'device.attributes["resource.kubernetes.io"]'
NIC_CLAUSES = (
    *(f"{NIC}.rateGbps {test}" for test in (">= 200", ">= 400", "== 200", "< 400", ">= 800")),
    f'{NIC}.linkLayer == "InfiniBand"',
    f'{NIC}["ifName"].startsWith("ib")',
    f'{NIC}.ifName.matches("^(ib|rdma)[0-2]$")',
    f"{NIC}.?rail.orValue(-1) in [0, 1, 2]",
    f"has({NIC}.rail)",
    f"!has({NIC}.replica) || {NIC}.replica == 0",
    f"{STANDARD}.numaNode == 0",
    f"({STANDARD}.numaNode == 1 || {NIC}.rateGbps > 200)",
    f'{NIC}.pkeys.split(",").exists(key, key == "0x8001")',
    f"cel.bind(nic, {NIC}, nic.rateGbps * 2 >= 800 && !nic.isVF)",
    f'!has(device.attributes["{GPUS}"].model)',
    f"{NIC}.mtu > 4000 ? true : {NIC}.rateGbps == 200",
)
# The first two fail on a device that lacks the attribute, and our engine lacks the last function.
AWKWARD_CLAUSES = (
    f"{NIC}.rail < 2",
    f"{NIC}.speed > 1",
    f"sets.contains([200, 400], [{NIC}.rateGbps])",
)
GPU_CLAUSES = (
    f'device.attributes["{GPUS}"].model == "h100"',
    f'device.capacity["{GPUS}"].memory.compareTo(quantity("64Gi")) >= 0',
    f'device.attributes["{GPUS}"].driverVersion.isGreaterThan(semver("550.9.0"))',
)


def nic_slices(node, offers, features):
    """The slices that the agent's own code makes of these offers."""
    snapshot = Snapshot(states={offer.device.name: offer for offer in offers})
    contents = slices.contents(snapshot, {}, features)
    return [
        slice_of(node, DRIVER, each.devices, n, len(contents), withheld.encode(each.withheld))
        for n, each in enumerate(contents)
    ]


def slice_of(node, driver, devices, number=0, count=1, note="[]"):
    metadata = {"name": f"{node}-{driver}-{number}", "annotations": {WITHHELD_ANNOTATION: note}}
    pool = {"name": node, "generation": 1, "resourceSliceCount": count}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}
    return {"metadata": metadata, "spec": spec}


def offer(number, *, group="ib", shares=1, fault=None, **attributes):
    prefix, layer = ("ib", "InfiniBand") if group == "ib" else ("rdma", "Ethernet")
    own = {"rdmaDevice": f"mlx5_{number}", "ifName": f"{prefix}{number}", "linkLayer": layer}
    facts = {**ATTRIBUTES, **own, "group": group, "rateGbps": 400, **attributes}
    device = Device(name=f"nic{number}", attributes=facts)
    return DeviceState(
        device=device,
        group=Group(name=group, shares=shares),
        conditions=Conditions([fault] if fault else []),
    )


def gpu(number, root, model="h100", memory="80Gi", version="550.54.15"):
    attributes = {
        "model": {"string": model},
        "driverVersion": {"version": version},
        PCIE_ROOT: {"string": root},
    }
    capacity = {"memory": {"value": memory}}
    return {"name": f"gpu{number}", "attributes": attributes, "capacity": capacity}


class Scenario:
    def __init__(self, seed):
        self.name = f"seed-{seed}"
        self._random = random.Random(seed)
        self.nodes, self.slices, self.taken, self.rules = [], [], [], []
        self._largest_count = 3
        features = slices.Features(self._one_in(2), self._one_in(2))
        shares = self._random.choice([1, 1, 1, 2, 3])
        for n in range(self._random.randint(1, 3)):
            self._add_node(f"{self.name}-{n}", shares, features)
        self.claims = [self._claim() for _ in range(1 + self._one_in(6))]
        self.pod = self._pod()

    def _one_in(self, number):
        return not self._random.randrange(number)

    def _add_node(self, name, shares, features):
        choose = self._random.choice
        labels = {"scenario": self.name, "zone": choose("ab"), "rack": choose("123")}
        taints = [{"key": "team", "value": "a", "effect": "NoSchedule"}] * self._one_in(8)
        self.nodes.append((name, labels, {"taints": taints, "unschedulable": self._one_in(15)}))
        offers = [self._offer(n, shares) for n in range(self._random.randint(2, 8))]
        gpus = [
            gpu(
                n,
                f"pci0000:{choose('0123')}0",
                choose(["h100", "a100"]),
                choose(["40Gi", "80Gi"]),
                choose(["550.54.15", "550.9.0-rc.1", "570.1.0"]),
            )
            for n in range(self._random.randint(1, 4))
        ]
        published = [*nic_slices(name, offers, features), slice_of(name, GPUS, gpus)]
        self.slices += published
        for spec in (each["spec"] for each in published):
            # Scheduler 1.34.3 panics at a request for more shared devices than their slice has.
            if any("allowMultipleAllocations" in device for device in spec["devices"]):
                self._largest_count = min(self._largest_count, len(spec["devices"]))
            for device in spec["devices"]:
                key = {"driver": spec["driver"], "pool": name, "device": device["name"]}
                if self._one_in(5):
                    self.taken.append((key, "allowMultipleAllocations" in device))
                elif self._one_in(25):
                    self.rules.append(key)
        if self._one_in(15):
            fast = f"{NIC}.?rateGbps.orValue(0) == 400"
            self.rules.append({"pool": name, "selectors": [{"cel": {"expression": fast}}]})

    def _offer(self, number, shares):
        choose = self._random.choice
        attributes = {
            "rateGbps": choose([200, 400, 400]),
            "mtu": choose([1500, 4092]),
            "pkeys": choose(["0xffff", "0xffff,0x8001"]),
            NUMA_NODE: choose([0, 1]),
            PCIE_ROOT: f"pci0000:{choose('0123')}0",
            **({"role": "frontend"} if self._one_in(6) else {"role": "compute", "rail": number}),
        }
        reason = self._one_in(8) and choose([Reason.LINK_DOWN, Reason.CORDONED])
        fault = Condition(reason, "seeded") if reason else None
        return offer(
            number, group=choose(["ib", "ib", "roce"]), shares=shares, fault=fault, **attributes
        )

    def _terms(self, exact):
        choose = self._random.choice
        terms = {
            "deviceClassName": choose(["rdma", "rdma", "rdma-compute", "rdma-ib", "rdma-roce"])
        }
        if self._one_in(12):
            terms["allocationMode"] = "All"
        else:
            terms["count"] = min(choose([1, 1, 1, 2, 2, 3]), self._largest_count)
        clauses = self._random.sample(NIC_CLAUSES, choose([0, 1, 1, 2]))
        clauses += [choose(AWKWARD_CLAUSES)] * self._one_in(25)
        expressions = [" && ".join(clauses)] if clauses and self._one_in(2) else clauses
        terms["selectors"] = [{"cel": {"expression": each}} for each in expressions]
        if self._one_in(8):
            terms["tolerations"] = [
                choose([{"operator": "Exists"}, {"key": "repair", "value": "x"}])
            ]
        if exact and self._one_in(15):
            terms["adminAccess"] = True
        return terms

    def _claim(self):
        choose, requests, constraints = self._random.choice, [], []
        for n in range(choose([1, 1, 1, 2])):
            if self._one_in(6):
                options = [{"name": name, **self._terms(exact=False)} for name in "ab"]
                requests.append({"name": f"nic{n}", "firstAvailable": options})
            else:
                requests.append({"name": f"nic{n}", "exactly": self._terms(exact=True)})
        nics = [each["name"] for each in requests]
        if self._one_in(3):
            selectors = [{"cel": {"expression": choose(GPU_CLAUSES)}}] * self._one_in(2)
            requests.append(
                {"name": "gpu", "exactly": {"deviceClassName": GPUS, "selectors": selectors}}
            )
            constraints += [{"requests": ["gpu", "nic0"], "matchAttribute": PCIE_ROOT}]
        if self._one_in(4):
            kind, attribute = choose(
                [
                    ("matchAttribute", NUMA_NODE),
                    ("matchAttribute", f"{DRIVER}/rateGbps"),
                    ("matchAttribute", f"{DRIVER}/replica"),
                    ("distinctAttribute", f"{DRIVER}/rdmaDevice"),
                ]
            )
            constraints.append({"requests": nics, kind: attribute})
        return {"devices": {"requests": requests, "constraints": constraints}}

    def _pod(self):
        choose = self._random.choice
        spec = {
            "nodeSelector": {"scenario": self.name} | ({"zone": "a"} if self._one_in(8) else {})
        }
        if self._one_in(6):
            key, operator, value = choose(
                [("zone", "NotIn", "a"), ("rack", "Gt", "1"), ("rack", "In", "2")]
            )
            term = {"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]}
            required = {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}
            }
            spec["affinity"] = {"nodeAffinity": required}
        if self._one_in(3):
            spec["tolerations"] = [{"key": "team", "value": choose("ab")}]
        spec["resourceClaims"] = [
            {"name": f"c{n}", "resourceClaimName": f"c{n}"} for n in range(len(self.claims))
        ]
        return objects.pod(self.name, "pod", **spec)
