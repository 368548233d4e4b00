"""`rdma-dra forget`."""

import argparse

from dra_driver import phrases
from dra_driver.cli import flags, terminal
from dra_driver.host import nic_history
from dra_driver.model import Error, UsageError
from dra_driver.runtime import files

_NAMED = 16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", metavar="DEVICE", help="any of its names, or its PCI address")
    flags.add_kubelet_dir(parser)


def run(options: argparse.Namespace) -> int:
    path = nic_history.path_in(options.kubelet_dir)
    known = nic_history.load(path)
    if not known.records:
        raise UsageError(
            f"{path} lists no NIC: run this in the agent's pod, or as root with the agent's "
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
    label = known.records.pop(found[0]).device(found[0]).label
    try:
        files.replace(str(path), known.encode(), durable=True)
    except OSError as error:
        raise Error(f"cannot write {path} ({error.strerror}): run this as root") from error
    print(terminal.paint(f"Forgot {label}. If it is present, the agent learns it anew."))
    return 0
