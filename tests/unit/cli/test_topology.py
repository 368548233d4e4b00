import sys

import pytest

from dra_driver.cli.main import main
from dra_driver.demo.hosts import HostTree, link

SWITCH = "pci0000:0a/0000:0a:01.0/0000:0b:00.0"


def draw(host, capsys):
    assert main(["devices", "--topology", "--host-root", str(host.root)]) == 0
    return capsys.readouterr().out


def test_the_tree_shows_what_shares_a_switch(tmp_path, capsys):
    host = HostTree(tmp_path)
    host.add_gpu(f"{SWITCH}/0000:0c:00.0/0000:0d:00.0", numa=2)
    pf = host.add_nic("mlx5_0", f"{SWITCH}/0000:0c:01.0/0000:0e:00.0", netdev="ib0", numa=2)
    vf = host.add_nic("mlx5_4", f"{SWITCH}/0000:0c:01.0/0000:0e:00.1", numa=2)
    link(vf.parent / "physfn", pf.parent)
    host.add_nic("mlx5_1", f"{SWITCH}/0000:0c:02.0/0000:0f:00.0/0000:10:00.0/0000:11:00.0", numa=2)
    host.add_nic("mlx5_2", "pci0000:80/0000:80:01.0/0000:81:00.0", numa=10, state="DOWN")
    host.add_nic("mlx5_3", "0000:90:00.0", numa=-1)
    host.add_nic("rxe0", None, netdev="eth1", link_layer="Ethernet", rate=10)
    tree, notes = draw(host, capsys).split("\n\n")
    assert tree.splitlines() == [
        "NUMA node 2",
        "└── PCIe root pci0000:0a",
        "    └── PCIe switch 0000:0b:00.0",
        "        ├── GPU 0000:0d:00.0  10de:2330  nvidia",
        "        ├── NIC 0000:0e:00.0  mlx5_0  ib0  InfiniBand 400 Gb/s  not offered",
        "        ├── NIC 0000:0e:00.1  mlx5_4  InfiniBand 400 Gb/s  VF of 0000:0e:00.0  offered",
        "        └── PCIe switch 0000:0f:00.0",
        "            └── NIC 0000:11:00.0  mlx5_1  InfiniBand 400 Gb/s  offered",
        "NUMA node 10",
        "└── PCIe root pci0000:80",
        "    └── NIC 0000:81:00.0  mlx5_2  InfiniBand 400 Gb/s  LinkDown",
        "NUMA node unknown",
        "└── PCIe root pci0000:90",
        "    └── NIC 0000:90:00.0  mlx5_3  InfiniBand 400 Gb/s  offered",
        "No PCI address",
        "└── NIC rxe0  eth1  Ethernet 10 Gb/s  offered",
    ]
    assert notes.startswith("mlx5_0: its VFs are offered in its place")
    assert "\nmlx5_2: link down" in notes


def test_gpus_are_drawn_on_a_host_with_no_nic(tmp_path, capsys):
    host = HostTree(tmp_path)
    host.add_gpu("pci0000:0a/0000:0a:00.0")
    output = draw(host, capsys)
    assert "GPU 0000:0a:00.0" in output
    assert "No RDMA devices" in output


@pytest.mark.parametrize("terminal", [True, False])
def test_colour_comes_from_the_terminal_and_never_from_sysfs(
    tmp_path, capsys, monkeypatch, terminal
):
    host = HostTree(tmp_path, simulated=True)
    host.add_nic("mlx\x1b[2J\x9b", "0000:10:00.0")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    output = draw(host, capsys)
    assert "  mlx[2J  " in output
    assert "offered (simulated)" in output
    assert ("\x1b" in output) == ("\x1b[32moffered" in output) == terminal


def test_there_is_no_json_form(tmp_path, capsys):
    assert main(["devices", "--topology", "-o", "json", "--host-root", str(tmp_path)]) == 2
    assert "use -o json alone" in capsys.readouterr().err
