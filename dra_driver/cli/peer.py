"""`rdma-dra peer`, which is what the pods of `selftest` run."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from dra_driver.cli import flags
from dra_driver.model import UsageError
from dra_driver.selftest import messages, traffic
from dra_driver.selftest.messages import Order, Stage, State

_POLL_SECONDS = 0.1


def configure(parser: argparse.ArgumentParser) -> None:
    text = "the file in which the command's orders appear"
    flags.add(parser, "--order", type=Path, metavar="FILE", help=text)
    flags.add_host_root(parser)


def run(options: argparse.Namespace) -> int:
    if not (options.order and options.order.is_file()):
        raise UsageError("peer runs in the pods of a self-test: run `kubectl rdma selftest`")

    def next_order(ended: Stage) -> Order:
        while True:
            order = messages.last(Order, options.order.read_text())
            if order and order.stage > ended:
                return order
            time.sleep(_POLL_SECONDS)

    def tell(state: State) -> None:
        print(messages.encode(state), flush=True)

    # A container's first process ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    traffic.serve(options.host_root, os.environ, next_order, tell)
    return 0
