"""What the programs here share: their options, their data, and a line to the other end.

Each runs in two pods: as the receiver, and as the sender, which is told the receiver's address.
"""

import argparse
import itertools
import json
import random
import signal
import socket
import sys
import time

SIZE = 1 << 20
_PORT = 18600
_PATIENCE = 180  # Only ends the wait for a receiver that never starts.


class Peer:
    """The other end, over TCP on the pods' primary network. No data goes this way."""

    def __init__(self, description):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument(
            "receiver", nargs="?", help="its address. Without it, this one receives"
        )
        parser.add_argument("--forever", action="store_true", help="move data until stopped")
        options = parser.parse_args()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # PID 1 would ignore the signal.
        self.sends = bool(options.receiver)
        self.rounds = itertools.count(1) if options.forever else [1]
        connection = _connect(options.receiver) if self.sends else _accept()
        self.own_address = connection.getsockname()[0]
        self._stream = connection.makefile("rw")

    def exchange(self, value=None):
        """Returns the other end's value, once it has come this far too."""
        print(json.dumps(value), file=self._stream, flush=True)
        return json.loads(self._stream.readline() or sys.exit("the other end has gone"))

    def finish(self, number, device, buffer):
        """Checks what the receiver got in a round, and prints the progress."""
        if not self.sends and bytes(buffer) != data(number, device):
            sys.exit(f"round {number}: the data that came over {device} is wrong")
        verb = "sent" if self.sends else "checked"
        print(f"round {number}: {verb} {SIZE} bytes over {device}", flush=True)


def data(number, device):
    return random.Random(f"{number} {device}").randbytes(SIZE)


def poll(attempt):
    while not (result := attempt()):
        time.sleep(0.005)  # Soft-RoCE needs the guest's one CPU too.
    return result


def _accept():
    with socket.create_server(("", _PORT)) as listener:
        return listener.accept()[0]


def _connect(address):
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return socket.create_connection((address, _PORT))
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
