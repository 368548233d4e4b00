"""`rdma-dra controller`."""

import argparse
from pathlib import Path

from dra_driver.cli import flags
from dra_driver.controller.leader import Options
from dra_driver.controller.reconcilers.recovery import share
from dra_driver.controller.replica import Replica
from dra_driver.fabric.bandwidth.scheduler import DEFAULT_HOURS
from dra_driver.fabric.probe.limit import DEFAULT_PERCENT
from dra_driver.runtime.runner import Runner

_SECONDS, _PERCENT = flags.whole_number(1, 86400, "seconds"), flags.whole_number(0, 100)


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_kubeconfig(parser)
    flags.add_http(parser)
    text = "the agents' config, for the names of their extended resources"
    flags.add(parser, "--config", type=Path, metavar="FILE", help=text)
    text = "act only while holding the Lease"
    flags.add_switch(parser, "--leader-elect", on=True, help=text)
    text = "evict an owned pod that has not started, and cannot start with its claim's NIC"
    flags.add_switch(parser, "--evict-stuck-pods", on=True, help=text)
    text = "evict a running pod whose NIC has failed for as long as its evict-after annotation says"
    flags.add_switch(parser, "--evict-annotated-pods", on=True, help=text)
    text = "of the Lease; by default the pod's own, or the kubeconfig's"
    flags.add(parser, "--namespace", metavar="NAME", help=text)
    for name, default, text in (
        ("--lease-seconds", "15", "how long a dead leader keeps the Lease"),
        ("--grace-seconds", "30", "how long a node or agent may be gone before its devices fail"),
        ("--pending-seconds", "5", "how long a cause of waiting must last to get an Event"),
        ("--stuck-seconds", "60", "how long a pod must be unable to start before it is evicted"),
        ("--quarantine-seconds", "600", "how long a dead holder's address stays reserved"),
    ):
        flags.add(parser, name, type=_SECONDS, default=default, metavar="N", help=text)
    text = "the share of the cluster's compute NICs that probes may withhold, beyond the first"
    default = str(DEFAULT_PERCENT)
    flags.add(
        parser, "--max-withheld-percent", type=_PERCENT, default=default, metavar="N", help=text
    )
    text = "how often to test each idle NIC's bandwidth; 0 leaves only `check --bandwidth`"
    hours, default = flags.whole_number(0, 8760, "hours"), str(DEFAULT_HOURS)
    flags.add(
        parser, "--bandwidth-interval-hours", type=hours, default=default, metavar="N", help=text
    )
    text = "the share of the nodes whose running pods one wide fault may evict"
    default = str(share.DEFAULT_PERCENT)
    flags.add(
        parser, "--max-evicted-percent", type=_PERCENT, default=default, metavar="N", help=text
    )


def run(options: argparse.Namespace) -> int:
    runner = Runner()
    runner.stop_on_signals()
    Replica(flags.collect(options, Options), runner).run()
    return 0
