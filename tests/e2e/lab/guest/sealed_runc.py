"""Keeps one sealed copy of runc in memory, and puts it first on the node's PATH.

Unless it already runs from such a copy, runc makes one for each container and each exec. QEMU
would translate the code of every copy anew.
"""

import fcntl
import os
import shutil
import signal
from pathlib import Path

copy = os.memfd_create("runc", os.MFD_ALLOW_SEALING)
os.write(copy, Path(shutil.which("runc")).read_bytes())
seals = fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE
fcntl.fcntl(copy, fcntl.F_ADD_SEALS, seals)
Path("/usr/local/bin/runc").symlink_to(f"/proc/{os.getpid()}/fd/{copy}")
signal.pause()
