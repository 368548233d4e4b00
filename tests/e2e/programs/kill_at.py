"""kill_at.py PF PID STEP COUNT: on a node, kills the agent as it reaches a step of a new pool."""

import os
import signal
import sys
import time
from pathlib import Path

pf, pid, last, count = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
STEPS = {
    "removed": lambda: not (pf / "virtfn0").exists(),
    "made": lambda: (pf / f"virtfn{count - 1}/net").exists(),
    "unbound": lambda: not (pf / "virtfn0/driver").exists(),
    "bound": lambda: (pf / "virtfn0/net").exists(),
    "up": lambda: any(int(f.read_text(), 16) & 1 for f in pf.glob("virtfn0/net/*/flags")),
}
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
Path("/run/kill_at.ready").touch()
for name, reached in STEPS.items():
    while not reached():
        time.sleep(0.002)
    if name == last:
        os.kill(pid, signal.SIGKILL)
        break
