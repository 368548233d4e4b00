"""`rdma-dra forget`."""

import argparse

from dra_driver import phrases
from dra_driver.agent.state_files import StateFiles, UsualLinks, plugin_directory
from dra_driver.cli import flags, terminal
from dra_driver.model import UsageError

_NAMED = 16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "device",
        metavar="DEVICE",
        help="the NIC's device name, RDMA name (such as mlx5_0), netdev or PCI address",
    )
    flags.add_kubelet_dir(parser)


def run(options: argparse.Namespace) -> int:
    files = StateFiles(plugin_directory(options.kubelet_dir))
    file = files.nics
    if not ((known := file.value) and known.records):
        raise UsageError(
            f"{file.path} lists no NIC: run this in the agent's pod, or as root with the agent's "
            "--kubelet-dir"
        )
    found = [
        name for name, each in known.records.items() if options.device in each.device(name).names
    ]
    if len(found) != 1:
        # After a reboot, a NIC that is present can have the kernel name of one that is missing.
        trouble = "several NICs" if found else "no NIC"
        names = phrases.name_some(found or sorted(known.records), _NAMED)
        raise UsageError(f"this node remembers {trouble} as {options.device}: give one of {names}")
    files.links.update(
        lambda old: old and UsualLinks({n: each for n, each in old.ports.items() if n != found[0]})
    )
    label = known.records.pop(found[0]).device(found[0]).label
    file.set(known)
    file.sync()
    if file.value is not known:  # The agent wrote the file meanwhile, and its version has won.
        return run(options)
    print(
        terminal.paint(
            f"Forgot {label}. If the NIC is still installed, the agent treats it as a new one."
        )
    )
    return 0
