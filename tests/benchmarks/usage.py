"""What a process has used, from /proc."""

import os
import re
import time
from pathlib import Path

AS_INSTALLED = {"PYTHONDONTWRITEBYTECODE": ""}  # Bytecode is cached, as it is after an install.
AS_IN_THE_IMAGE = AS_INSTALLED | {"PYTHONOPTIMIZE": "2"}


def cpu_seconds(process):
    """With that of threads which have ended."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def rss_mib(process, *, peak=False):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+)", status)[1]) / 1024


def idle_percent(processes, settle, seconds=60):
    """The share of a core that each uses over a whole cycle of the agent's reads."""
    time.sleep(settle)
    before = [cpu_seconds(process) for process in processes]
    time.sleep(seconds)
    return [
        100 * (cpu_seconds(p) - used) / seconds for p, used in zip(processes, before, strict=True)
    ]
