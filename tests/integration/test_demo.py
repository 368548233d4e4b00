"""`rdma-dra demo`, as its user runs it."""

import contextlib
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dra_driver.demo import binaries
from dra_driver.demo.process import Process
from tests.support.waiting import becomes

DEMO = [sys.executable, "-m", "dra_driver", "demo"]


def processes_using(directory):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [path] if str(directory) in path.read_text() else []
    return found


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_it_tells_its_story_stays_up_and_leaves_no_process(tmp_path, ending):
    with Process([*DEMO, "--keep"], tmp_path / "output") as demo:
        demo.wait_until(lambda: "ports/1/state" in demo.log.read_text())
        output = demo.log.read_text()
        assert re.findall(r"scheduler: +(pci\S+)", output) == [
            "pci-0000-14-00-0",
            "pci-0000-44-00-0",
        ]
        assert "gpu-b2/pci-0000-14-00-0 (mlx5_0) is cabled to leaf-b1 port 2" in output
        blocks = re.findall(r"scheduler: .* in block (\S+)", output)
        assert blocks == blocks[:1] * 3 != []
        assert "Ready=False, LinkDown" in output
        blamed = r"The network is at fault: job-1 holds gpu-\S+ \(mlx5_\d\) on leaf-\w+ port \d"
        assert re.search(rf"{blamed}, which has had LinkDown since 20\S+Z: link down", output)
        assert "/dev/infiniband/uverbs2 /dev/infiniband/rdma_cm" in output

        kubeconfig = Path(re.search(r"KUBECONFIG=(\S+)", output)[1])
        kubectl = [
            binaries.find("kubectl"),
            f"--kubeconfig={kubeconfig}",
            f"--cache-dir={tmp_path}",
        ]
        assert "trainer-1" in subprocess.check_output([*kubectl, "get", "pods"], text=True)
        directory = kubeconfig.parents[1]
        assert len(processes_using(directory)) == 11

        demo.send_signal(ending)
        status = demo.wait(60)
        becomes(lambda: processes_using(directory), [])
    if ending == signal.SIGINT:
        assert status == 0
        assert not directory.exists()
    shutil.rmtree(directory, ignore_errors=True)
