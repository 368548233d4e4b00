"""`rdma-dra demo`."""

import argparse
import contextlib
import io
import shutil
import signal
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from dra_driver.cli import fabric, flags, main, terminal
from dra_driver.demo import binaries, samples, story
from dra_driver.host.discovery import SIMULATED_MARKER
from dra_driver.kube import credentials
from dra_driver.kube.client import Client
from dra_driver.model import Error

_MAX_TEMPORARY_PATH = 40  # so that the sockets below it fit in a Unix address


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_switch(
        parser, "--keep", help="leave the cluster up until Ctrl-C, and print a kubeconfig"
    )
    text = "write the sample host to this directory and exit; --host-root can then read it"
    flags.add(parser, "--sample-host", type=Path, metavar="DIR", help=text)
    flags.add_choice(parser, "--sample", choices=samples.SAMPLES, help="the machine to simulate")


def run(options: argparse.Namespace) -> int:
    if options.sample_host:
        return _write_sample_host(options.sample, options.sample_host)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    parent = "/tmp" if len(tempfile.gettempdir()) > _MAX_TEMPORARY_PATH else None
    _step(f"Starting a Kubernetes {binaries.KUBERNETES_VERSION} control plane and the agent")
    _say(f"The host is the sample `{options.sample}`, and the kubelet is a stand-in.")
    with (
        tempfile.TemporaryDirectory(prefix="rdma-dra-", dir=parent) as directory,
        story.stage(Path(directory), _say, options.sample) as stage,
    ):
        _tell(stage)
        _tell_of_fabric(stage)
        _tell_of_diagnosis(stage)
        if options.keep:
            _keep(stage)
    return 0


def _tell(stage: story.Stage) -> None:
    _step(f"The agent published a ResourceSlice for {story.NODE}")
    keys = ("rdmaDevice", "ifName", "rateGbps", "role", "rail", "nearestGPU", "gpuDistance")
    rows = [
        [name, *(str(each.get(key, "")) for key in keys)]
        for name, each in stage.published().items()
    ]
    header = ("DEVICE", "RDMA", "NETDEV", "GBPS", "ROLE", "RAIL", "NEAREST GPU", "BY")
    print(textwrap.indent(terminal.table(header, rows), "   "))

    _step("Pod trainer-0 asks for a NIC of the class rdma-compute")
    _say(f"selector:   {story.SELECTOR}")
    first = stage.run_pod("trainer-0")
    _show(first)

    spare = next(name for name in stage.published() if name != first.device)
    _step(f"Two links fail: {first.device}, which trainer-0 holds, and {spare}, next in line")
    stage.fail_link(first.device)
    stage.fail_link(spare)
    condition = stage.ready_condition(first.claim, "False")
    _say(f"claim {first.claim}: Ready={condition['status']}, {condition['reason']}")
    _say(condition["message"])

    _step("Pod trainer-1 asks for the same, and is steered to a live link")
    _show(stage.run_pod("trainer-1"))


def _tell_of_fabric(stage: story.Stage) -> None:
    _step(f"{len(story.PLACES) - 1} more nodes join, and the controller maps their sample switches")
    stage.grow()
    blocks = stage.blocks()
    for block in sorted(set(blocks.values())):
        _say(f"block {block}: {' '.join(node for node in blocks if blocks[node] == block)}")
    for finding in fabric.fetch(Client(credentials.load(str(stage.plane.kubeconfig)))).findings:
        _say(f"{finding.kind}: {finding.message}")

    _step("A job of 3 pods asks to stay in one block")
    for node in sorted(stage.run_job("job", 3)):
        _say(f"scheduler:  {node}, in block {blocks[node]}")


def _tell_of_diagnosis(stage: story.Stage) -> None:
    _step("A link dies under the job, whose pods stay Running. Its owner asks why it hangs")
    placements = [stage.start_pod(f"job-{n}") for n in range(3)]
    stage.fail_link_of(placements[1])
    _say("$ kubectl rdma diagnose job/job")
    command, parser = main.load(main.PLUGIN, "diagnose")
    words = ["job/job", "-n", "default", "-o", "table", f"--kubeconfig={stage.plane.kubeconfig}"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        command.run(parser.parse(words))
    print(textwrap.indent(output.getvalue(), "   "), end="", flush=True)


def _show(placement: story.Placement) -> None:
    _say(f"scheduler:  {placement.device} on {story.NODE}")
    _say(f"container:  {' '.join(placement.nodes)}")
    for name, value in placement.variables.items():
        _say(f"            {name}={value}")


def _keep(stage: story.Stage) -> None:
    _step("The cluster stays up until Ctrl-C. In another terminal:")
    _say(f"export KUBECONFIG={stage.plane.kubeconfig}")
    _say(f"{binaries.find('kubectl')} get resourceslices,resourceclaims")
    _say(f"{sys.executable} -m dra_driver fabric")
    _say(f"echo '4: ACTIVE' > {stage.host.sys}/class/infiniband/{stage.failed[0]}/ports/1/state")
    try:
        while True:
            stage.check()
            time.sleep(1)
    except KeyboardInterrupt:
        _step("Stopping")


def _write_sample_host(name: str, directory: Path) -> int:
    marked = (directory / SIMULATED_MARKER).exists()
    if (directory / "sys").exists() and not marked:
        raise Error(f"{directory} already has a sys/ of its own: give an empty directory")
    try:
        for part in ("sys", "dev/infiniband", "proc/net") if marked else ():
            shutil.rmtree(directory / part, ignore_errors=True)  # It may be another sample's.
        samples.build(name, directory)
    except OSError as error:
        raise Error(f"cannot write in {directory} ({error.strerror}): choose another") from error
    print(f"Wrote a sample host. Try: rdma-dra devices --host-root {directory}")
    return 0


def _step(text: str) -> None:
    print(terminal.paint(f"== {text}", "bold"), flush=True)


def _say(text: str) -> None:
    print(terminal.paint(f"   {text}"), flush=True)
