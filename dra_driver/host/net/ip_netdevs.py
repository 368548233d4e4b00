"""The netdevs that can carry TCP, in the calling thread's network namespace."""

import socket

from dra_driver.host.net import addresses


def names() -> list[str]:
    """Returns those that have an address which is not IPv6 link-local, oldest first."""
    addressed = {each.message.netdev_index for each in addresses.read() if each.routable}
    return [name for index, name in sorted(socket.if_nameindex()) if index in addressed]
