"""Whether the container runtime will give pods what the agent prepares."""

from collections.abc import Iterator
from pathlib import Path

from dra_driver.doctor import memlock, runtime_config
from dra_driver.doctor.findings import Finding, Status, from_message, ok, problem, unknown
from dra_driver.doctor.machine import Machine
from dra_driver.doctor.runtime_config import Runtime
from dra_driver.model import Config, Error
from dra_driver.rpc import sockets


class RuntimeChecks:
    """RuntimeChecks reads the runtime's config once, for all the checks that need it."""

    def __init__(self, machine: Machine, config: Config, nri_socket: Path) -> None:
        self._machine = machine
        self._config = config
        self._nri_socket = nri_socket
        self._nri_answers = sockets.listening(nri_socket)
        self._runtime: Runtime | Finding  # the finding says why it is unknown
        try:
            self._runtime = runtime_config.find(machine)
        except Error as error:
            self._runtime = from_message(Status.UNKNOWN, str(error))

    def cdi(self, directory: Path, *, needed: bool) -> Iterator[Finding]:
        if not needed:
            yield ok("not needed, as only extended resources are served")
        elif isinstance(self._runtime, Finding):
            yield self._runtime
        else:
            yield self._cdi(self._runtime, directory)

    def _cdi(self, runtime: Runtime, directory: Path) -> Finding:
        name, directories = runtime.name, runtime.cdi_directories
        if runtime.cdi is None:
            return unknown(
                "containerd's config leaves CDI at its default, which is off in 1.7 and on from "
                "2.0, and its version cannot be read",
                f"run this as root, or {runtime.cdi_switch}",
            )
        if not runtime.cdi:
            return problem(
                f"CDI is off in {name}, so a pod with a claim does not get its devices",
                f"{runtime.cdi_switch}, and restart {name}",
            )
        if not any(self._machine.is_same(each, directory) for each in directories):
            return problem(
                f"{name} reads CDI specs from {', '.join(directories) or 'nowhere'}, and the "
                f"agent's {directory} is none of these on the host",
                "set --cdi-dir (chart value cdiDir) to one of them, or add it to cdi_spec_dirs",
            )
        if runtime.edited:
            return unknown(
                f"CDI is on in the config, but {runtime.edited[0]} changed after {name} started",
                f"restart {name} if that edit was about CDI",
            )
        return ok(f"on in {name}, which reads {directory}")

    def nri(self) -> Iterator[Finding]:
        networked = [group.name for group in self._config.groups if group.nri_need()]
        if self._nri_answers:
            yield ok(f"the runtime listens at {self._nri_socket}")
        elif self._nri_answers is None:
            yield unknown(f"cannot connect to {self._nri_socket}", "run this as root")
        elif networked:
            cause, cure = self._why_no_nri()
            groups = ", ".join(networked)
            yield problem(
                f"{cause}, so no pod can get a device of a group that needs it ({groups})", cure
            )
        elif isinstance(self._runtime, Finding):
            cause = f"nothing listens at {self._nri_socket}, and {self._runtime.message}"
            yield unknown(cause, self._runtime.cure)
        else:
            cause, cure = self._why_no_nri()
            loss = "pods get neither NCCL_IB_HCA nor an unlimited memlock"
            yield Finding(Status.WARNING, f"{cause}, so {loss}", cure)

    def _why_no_nri(self) -> tuple[str, str]:
        runtime, silence = self._runtime, f"nothing listens at {self._nri_socket}"
        if isinstance(runtime, Finding):
            return silence, "enable NRI in the container runtime, or correct --nri-socket"
        if sockets.listening(self._machine.path(runtime.nri_socket)):
            return (
                f"{runtime.name} serves NRI at {runtime.nri_socket} on the host, but {silence}",
                "set --nri-socket (chart value nri.socket) to that socket",
            )
        if runtime.nri:
            cause = f"NRI is on in {runtime.name}'s config, but {silence}"
            return cause, f"restart {runtime.name}, and check its log"
        cause = silence if runtime.nri is None else f"NRI is off in {runtime.name}"
        return cause, f"{runtime.nri_switch}, and restart {runtime.name}"

    def netns_mode(self, exclusive: bool | None) -> Iterator[Finding]:
        if exclusive is None:
            yield unknown("ib_core's netns_mode cannot be read", "run `rdma system show`")
        elif not exclusive:
            yield ok("shared")
        elif self._nri_answers:
            yield ok("exclusive, and NRI is there to move each device into its pod")
        elif self._nri_answers is None:
            yield unknown("exclusive, which needs NRI, and that is unknown", "run this as root")
        else:
            cause, cure = self._why_no_nri()
            yield problem(
                "in exclusive RDMA netns mode a pod sees its device only if NRI moves it in, "
                f"and {cause}",
                f"{cure}; or boot with `options ib_core netns_mode=1` for shared mode",
            )

    def memlock(self, *, lifted: bool) -> Iterator[Finding]:
        runtime = self._runtime
        if lifted and self._nri_answers:
            yield ok("the agent lifts the limit through NRI")
        elif isinstance(runtime, Finding):
            yield runtime
        elif not (limit := runtime.process.memlock() if runtime.process else ""):
            yield unknown(f"{runtime.name}'s limit cannot be read", "run this as root on the node")
        elif limit == "unlimited":
            yield ok(f"pods inherit an unlimited memlock from {runtime.name}")
        elif lifted and self._nri_answers is None:
            yield unknown("it depends on NRI, which is unknown", "run this as root")
        else:
            lift = "enable NRI" if lifted else "set the chart value nri.unlimitedMemlock"
            yield Finding(
                Status.PROBLEM if lifted else Status.WARNING,
                f"pods inherit {runtime.name}'s memlock of {memlock.size(int(limit))}, and can "
                "register no more memory than that unless they have CAP_IPC_LOCK",
                f"{lift}, or set LimitMEMLOCK=infinity in {runtime.name}'s systemd unit",
            )
