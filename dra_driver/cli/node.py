"""`rdma-dra node`."""

import argparse
import logging
import os
import re

from dra_driver.agent.main import Agent
from dra_driver.agent.parts import Options
from dra_driver.cli import flags
from dra_driver.fabric.api import ENFORCE, OFF, REPORT
from dra_driver.runtime.runner import Runner


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_node_name(parser)
    flags.add_host(parser)
    flags.add_runtime(parser)
    flags.add_kubeconfig(parser)
    flags.add_http(parser)
    text = (
        "the ConfigMap that --config is mounted from; the agent watches it to apply edits at once"
    )
    flags.add(parser, "--config-map", type=_namespaced, metavar="NAMESPACE/NAME", help=text)
    text = "give a shared-plugin pool's devices through CDI"
    flags.add_switch(parser, "--use-cdi", "-use-cdi", help=text)
    text = "lift the memlock limit of containers that hold a device, through NRI"
    flags.add_switch(parser, "--unlimited-memlock", help=text, on=True)
    text = "whether to probe other nodes' NICs, and whether to withhold one that fails them"
    flags.add_choice(parser, "--probes", choices=(ENFORCE, REPORT, OFF), help=text)
    text = (
        "ask each InfiniBand switch for its name and port; turn this off if the fabric has an M_Key"
    )
    flags.add_switch(parser, "--switch-queries", help=text, on=True)


def run(options: argparse.Namespace) -> int:
    runner = Runner()
    runner.stop_on_signals()
    Agent(flags.collect(options, Options), runner).run()
    # The successor takes over when this process ends, and Python's own shutdown can take seconds.
    logging.shutdown()
    os._exit(0)


def _namespaced(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]+/[a-z0-9.-]+", text):
        raise ValueError("is not NAMESPACE/NAME, such as kube-system/rdma-dra")
    return text
