"""GUIDs need mlx5, so the agent's requests are compared with those that iproute2 sends."""

import re
import subprocess

import pytest

from dra_driver.host.net import netlink, vf_settings
from dra_driver.model import VfSettings
from tests.support import packages

OWN = bytes.fromhex("0211223344556677")
SETTINGS = [
    *vf_settings.for_infiniband(3, OWN),
    *vf_settings.for_ethernet(3, OWN, VfSettings(trust=True, vlan=100)),
]
# Each has the bytes of its structure that are padding, which iproute2 leaves unset.
WORDS = {
    "node GUID": (f"node_guid {OWN.hex(':')}", slice(4, 8)),
    "port GUID": (f"port_guid {OWN.hex(':')}", slice(4, 8)),
    "link state": ("state auto", slice(0)),
    "MAC": (f"mac {OWN[:6].hex(':')}", slice(10, None)),
    "vlan": ("vlan 100", slice(0)),
    "spoofCheck": ("spoofchk on", slice(0)),
    "trust": ("trust on", slice(0)),
}


def parsed(body, padding):
    [(outer, vfs)] = netlink.attributes(body[16:]).items()
    [(inner, vf)] = netlink.attributes(vfs).items()
    [(kind, value)] = netlink.attributes(vf).items()
    value = bytearray(value)
    value[padding] = bytes(len(value[padding]))
    return body[:16], outer, inner, kind, value


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda each: each.name)
def test_each_request_is_that_of_iproute2(setting):
    packages.need("strace", "iproute2")
    words, padding = WORDS[setting.name]
    command = f"unshare --net strace -e trace=sendmsg -e write=all ip link set lo vf 3 {words}"
    trace = subprocess.run(command.split(), capture_output=True, text=True).stderr
    rows = re.findall(r"^ \| [0-9a-f]{5}  (.{48})", trace.rpartition("sendmsg(")[2], re.MULTILINE)
    theirs = bytes.fromhex("".join(rows))[netlink.HEADER.size :]
    assert parsed(vf_settings.request(1, setting), padding) == parsed(theirs, padding)
