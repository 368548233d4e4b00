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
    text = "the agents' config file, from which the controller reads the extended resources' names"
    flags.add(parser, "--config", type=Path, metavar="FILE", help=text)
    text = "elect one leader among the replicas, through a Lease"
    flags.add_switch(parser, "--leader-elect", on=True, help=text)
    text = "evict a pod that cannot start with its claim's NIC, if an owner will create it again"
    flags.add_switch(parser, "--evict-stuck-pods", on=True, help=text)
    text = "evict a running pod whose NIC has failed for as long as its evict-after annotation says"
    flags.add_switch(parser, "--evict-annotated-pods", on=True, help=text)
    text = "the namespace of the Lease (default: the pod's own, or the kubeconfig's)"
    flags.add(parser, "--namespace", metavar="NAME", help=text)
    for name, default, text in (
        ("--lease-seconds", "15", "how long a standby waits for a silent leader"),
        (
            "--grace-seconds",
            "30",
            "how long a node or its agent may be away before its NICs count as failed",
        ),
        ("--pending-seconds", "5", "how long a pod must be Pending before an Event says why"),
        ("--stuck-seconds", "60", "how long a pod must be unable to start before it is evicted"),
        (
            "--quarantine-seconds",
            "600",
            "how long an IP address stays reserved after its pod is gone",
        ),
    ):
        flags.add(parser, name, type=_SECONDS, default=default, metavar="N", help=text)
    text = "probes withhold at most this percentage of the compute NICs, or one NIC if that is more"
    default = str(DEFAULT_PERCENT)
    flags.add(
        parser, "--max-withheld-percent", type=_PERCENT, default=default, metavar="N", help=text
    )
    text = "how often to test each idle NIC's bandwidth; with 0, only `check --bandwidth` tests it"
    hours, default = flags.whole_number(0, 8760, "hours"), str(DEFAULT_HOURS)
    flags.add(
        parser, "--bandwidth-interval-hours", type=hours, default=default, metavar="N", help=text
    )
    text = (
        "when many NICs fail together, evict running pods from at most this percentage of the nodes"
    )
    default = str(share.DEFAULT_PERCENT)
    flags.add(
        parser, "--max-evicted-percent", type=_PERCENT, default=default, metavar="N", help=text
    )


def run(options: argparse.Namespace) -> int:
    runner = Runner()
    runner.stop_on_signals()
    Replica(flags.collect(options, Options), runner).run()
    return 0
