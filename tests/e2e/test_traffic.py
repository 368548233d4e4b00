"""Real RDMA programs, through a granted NIC and on the pod's own address."""

import json

import pytest

from tests.e2e import driver, traffic
from tests.e2e.driver import ROCE, pod, with_claim, with_doctor, with_resource
from tests.e2e.lab.cluster import CommandError
from tests.e2e.test_network import NON_ROOT

DSCP = 26
RAIL0 = {
    "name": "rail0",
    "match": {"ifName": "rdma0"},
    "resourceName": ROCE,
    "shares": 2,
    "trafficClass": DSCP << 2,
    "network": {"type": "macvlan", "subnet": "host", "rangeStart": 128, "rangeEnd": 250},
}
# A label on the nodes chooses what the second rail does, which spares a rollout for each.
RAIL1 = {
    "auto": {"trafficClass": DSCP << 2},
    "macvlan": {key: RAIL0[key] for key in ("shares", "trafficClass", "network")},
    "ipvlan": {"trafficClass": DSCP << 2, "network": {"type": "ipvlan", "subnet": "fd78:1::/64"}},
    "vlan": {"network": {"type": "macvlan", "subnet": "10.78.100.0/24", "vlan": 100}},
    "move": {"network": {"type": "move"}},
}
BOTH_RAILS = {"name": "both", "nodeSelector": {"rail1": "both"}, "match": {"ifName": "rdma*"}}
BOTH_RAILS |= RAIL1["auto"]
ALL_REDUCE = """
from mpi4py import MPI
print("sum", MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 20))
"""


def install(cluster):
    second = [
        {"name": name, "match": {"ifName": "rdma1"}, "nodeSelector": {"rail1": name}, **fields}
        for name, fields in RAIL1.items()
    ]
    driver.install(cluster, config={"groups": [BOTH_RAILS, RAIL0, *second]})


@pytest.fixture(autouse=True)
def chart(cluster):
    install(cluster)


def start_pair(lab, *more):
    one, two = lab.nodes
    lab.wait_for(lambda: driver.allocatable(lab, two) == "2", f"{ROCE}: 2")
    pods = [*with_claim(pod("claimed", one, **NON_ROOT), "rdma0"), *more]
    lab.apply([*pods, *with_resource(pod("legacy", two, **NON_ROOT))])
    lab.wait_ready("claimed", "legacy")


def exchange(lab, programs, server, client):
    ends = traffic.address(lab, server), traffic.address(lab, client)
    with traffic.without_rejections(lab.nodes):
        for program in programs:
            with traffic.capture(lab.node(1)) as packets:
                traffic.run(lab, program, server, client, ends[0])
            assert packets == {(*ends, DSCP), (*ends[::-1], DSCP)}, program


def start_on_rail1(lab, group, **places):
    lab.kubectl("label", "nodes", "--all", "--overwrite", f"rail1={group}")
    for name, node in places.items():
        lab.apply(with_claim(pod(name, lab.node(node), **NON_ROOT), class_name=f"rdma-{group}"))
    lab.wait_ready(*places)


def test_each_library_uses_its_own_pods_address_and_the_traffic_class(lab):
    start_pair(lab, *with_claim(pod("sharer", lab.node(1), **NON_ROOT), "rdma0"))
    lab.wait_ready("sharer")
    exchange(lab, traffic.PROGRAMS, "claimed", "legacy")
    exchange(lab, ["ucx"], "sharer", "legacy")
    lab.kubectl("delete", "pod", "claimed")
    exchange(lab, ["ucx"], "legacy", "sharer")


@pytest.mark.full
def test_open_mpi_reduces_over_ucx(lab):
    one, two = lab.nodes
    lab.apply([*with_claim(pod("a", one), "rdma0"), *with_claim(pod("b", two), "rdma0")])
    lab.wait_ready("a", "b")
    remote = lab.get("pod", "b")["status"]["podIP"]
    # A shell on a port stands in for sshd. Unlike that, it keeps the container's variables.
    lab.exec("b", "busybox nc -l -p 2222 -e /bin/sh >/dev/null 2>&1 </dev/null &")
    agent = '#!/bin/sh\nhost=$1; shift; echo "$@" | busybox nc $host 2222'
    files = 'echo "$0" >/tmp/reduce.py; echo "$1" >/tmp/rsh; chmod +x /tmp/rsh'
    for name in "ab":
        lab.exec(name, ["sh", "-c", files, ALL_REDUCE, agent])
    # UCX tells IPv4 datagrams by a field that only mlx5 fills in, and would drop Soft-RoCE's.
    settings = "-x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_UD_VERBS_ETH_DGID_CHECK=n"
    with traffic.capture(one) as packets:
        output = lab.exec(
            "a",
            f"timeout 200 mpirun --allow-run-as-root --host localhost,{remote} --prtemca "
            "plm_ssh_agent /tmp/rsh --prtemca oob_tcp_if_include eth0 --mca pml ucx "
            "--mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self --mca osc ucx "
            f"{settings} python3 /tmp/reduce.py",
        )
    assert output.count("sum 41") == 2, output
    ends = traffic.address(lab, "a"), traffic.address(lab, "b")
    assert packets == {(*ends, DSCP), (*ends[::-1], DSCP)}


@pytest.mark.full
def test_the_same_config_serves_nodes_with_a_router_between_them(lab):
    one, two = lab.nodes
    router = [
        "link add leaf2 up type bridge",
        "link set rdma0-2 master leaf2",
        "address add 10.78.0.254/24 dev rdma0",
        "address add 10.79.0.254/24 dev leaf2",
    ]
    lab.run("ip", "-batch", "-", stdin="\n".join(router))
    readdress = "ip -4 address flush dev rdma0; ip address add {}/24 dev rdma0"
    try:
        one.run("ip route add 10.79.0.0/16 via 10.78.0.254")
        two.run(f"{readdress.format('10.79.0.2')}; ip route add 10.78.0.0/24 via 10.79.0.254")
        start_pair(lab)
        assert traffic.address(lab, "legacy").startswith("10.79.0.")
        exchange(lab, traffic.PROGRAMS, "claimed", "legacy")
    finally:
        one.run("ip route del 10.79.0.0/16")
        two.run(readdress.format(two.address("rdma0")))
        undo = ["link set rdma0-2 master rdma0", "link del leaf2", "-4 address flush dev rdma0"]
        for command in undo:
            lab.run("ip", *command.split())


@pytest.mark.parametrize(
    "group", ["move", *(pytest.param(g, marks=pytest.mark.full) for g in ("ipvlan", "vlan"))]
)
def test_rping_runs_over_each_other_kind_of_interface(lab, group):
    state = "ip -4 -brief address show dev rdma1; ip -brief link show type vlan"
    before = lab.node(1).run(state)
    start_on_rail1(lab, group, server=1, client=2)
    traffic.run(lab, "rping", "server", "client", traffic.address(lab, "server", "rdma1"))
    if group == "vlan":
        assert "id 100" in lab.node(1).run("ip -details link show type vlan")
    lab.kubectl("delete", "pods", "--all")
    lab.wait_for(lambda: lab.node(1).run(state) == before, "the host to be as it was")


def test_doctor_agrees_with_the_variables_of_a_macvlan_pod(lab):
    lab.kubectl("label", "nodes", "--all", "--overwrite", "rail1=none")
    lab.apply(with_claim(with_doctor(pod("doctor", lab.node(1), **NON_ROOT)), "rdma0"))
    lab.wait_ready("doctor")
    findings = json.loads(lab.exec("doctor", "rdma-dra doctor --in-pod -o json"))["findings"]
    assert [each["status"] for each in findings if each["check"] == "libraries"] == ["ok"] * 5
    with pytest.raises(CommandError, match="the address of the host or of another pod"):
        print(lab.exec("doctor", "env -u NCCL_IB_ADDR_RANGE rdma-dra doctor --in-pod"))
