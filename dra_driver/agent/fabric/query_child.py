"""The child process that asks InfiniBand switches who they are. `switch_queries` runs it."""

import contextlib
import json
import sys
from pathlib import Path

from dra_driver.fabric.api import Neighbour
from dra_driver.fabric.topology import smp
from dra_driver.host.rdma import host_view, umad


def main(root: Path) -> None:
    questions, answers = json.load(sys.stdin), {}
    # After any OSError, the port is left out of the answers.
    with contextlib.suppress(OSError), host_view.entered(root):
        for name, (device, port, known) in questions.items():
            with contextlib.suppress(OSError), umad.opened(device, port) as transport:
                found = smp.Walk(transport, port).neighbour(known and Neighbour(*known))
                answers[name] = found._asdict() if found else None
    json.dump(answers, sys.stdout)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
