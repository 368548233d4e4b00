"""Finds the NIC that NODE and DEVICE name on a command line."""

import argparse
import re

from dra_driver import phrases
from dra_driver.cli import cells, cluster, flags
from dra_driver.config.schema import did_you_mean
from dra_driver.fabric import documents
from dra_driver.host import names
from dra_driver.kube.client import RDMA_NODES, Client, Object
from dra_driver.model import UsageError, device_of

_PCI_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_PCI_NAME = re.compile(r"pci(-[0-9a-f]+){4}(-sf[0-9]+)?")
_NAMED = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("node", type=node_name, metavar="NODE", help="the NIC's node")
    text = "the NIC's device name, RDMA name (such as mlx5_0), netdev or PCI address"
    parser.add_argument("device", metavar="DEVICE", help=text)
    cluster.configure(parser)


def resolve(client: Client, node: Object, word: str) -> str:
    """Returns the device name. A PF can be named although only its VFs are on offer."""
    devices, name = node["devices"], device_of(word)
    if address := _PCI_ADDRESS.fullmatch(word.lower()):
        name = names.for_function(address[0] if address[1] else f"0000:{address[0]}")
    if name in node["cordons"] or covered(node, name):
        return name
    found = [
        each["name"] for each in devices if word and word in (each["rdmaDevice"], each["ifName"])
    ]
    found = found or _unoffered_functions(client, node, word)
    if len(found) == 1:
        return str(found[0])
    if found:
        raise UsageError(f"{word} names {' and '.join(found)} on {node['name']}: give one of those")
    if not node["healthy"] and _PCI_NAME.fullmatch(name):
        return name
    if not node["healthy"]:
        cure = "give the NIC's PCI address, which `rdma-dra devices` shows there"
        raise UsageError(
            f"{node['name']} does not publish its NICs now, so the name {word} is unknown: {cure}"
        )
    known = (each[key] for each in devices for key in ("name", "rdmaDevice", "ifName"))
    listed = phrases.name_some([cells.label(each) for each in devices], _NAMED) or "none"
    hint = did_you_mean(word, known) or f". It has {listed}"
    raise UsageError(f"{node['name']} has no device {word}{hint}")


def _unoffered_functions(client: Client, node: Object, word: str) -> list[str]:
    """Looks up a PF whose VFs are offered in its place. Only the RdmaNode has its RDMA name."""
    item = client.find(RDMA_NODES, node["name"]) if node["healthy"] else None
    nics = documents.read_status(item.get("status", {})).nics if item else {}
    return [name for name, nic in nics.items() if nic.rdma_device == word and covered(node, name)]


def covered(node: Object, name: str) -> list[Object]:
    """Returns the devices that a cordon of that name takes out: the NIC itself, and its VFs."""
    return [each for each in node["devices"] if name in (each["name"], function_of(each))]


def function_of(device: Object) -> str:
    """Returns the device name of a VF's PF, or of a sub-function's, and otherwise its own."""
    if device["pfAddress"]:
        return names.for_function(device["pfAddress"])
    return re.sub(r"^(pci-.*)-sf[0-9]+$", r"\1", device["name"])


def label(node: Object, name: str) -> str:
    own = (cells.label(each) for each in node["devices"] if each["name"] == name)
    return f"{node['name']} {next(own, name)}"


def node_name(text: str) -> str:
    try:
        return flags.node_name(text.removeprefix("node/"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} {error}") from None
