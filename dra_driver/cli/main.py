"""The `rdma-dra` command. Only the module of the command that is run gets imported."""

import importlib
import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from types import ModuleType

from dra_driver import __version__
from dra_driver.cli import flags
from dra_driver.config import shared_plugin
from dra_driver.config.schema import did_you_mean
from dra_driver.model import Error, UsageError
from dra_driver.runtime import logs

# Each is a module here, with configure(parser) and run(options) -> exit status. Those of the first
# table are also commands of `kubectl rdma`, and take the flags of `cluster.configure`.
CLUSTER_COMMANDS = {
    "status": "Show the cluster's RDMA devices, their health and their holders",
    "explain": "Say why a pod waits, or what it holds and how that is doing",
    "diagnose": "Say whether a hung job's trouble is the network's, and where",
    "fabric": "Show switches, rails and nodes, with what is miscabled or unreachable",
    "check": "Probe the NICs of some nodes against each other now",
    "selftest": "Run pods on two nodes through each API, and move RDMA traffic between them",
    "cordon": "Take one NIC out of service, and leave its holders running",
    "uncordon": "Put a cordoned NIC back in service",
}
COMMANDS = {
    "node": "Run the node agent",
    "controller": "Run the controller, which explains stuck pods and failed devices",
    **CLUSTER_COMMANDS,
    "devices": "List this host's RDMA devices, and why any is not offered",
    "doctor": "Check this node, or a pod from the inside, and name the cure",
    "config": "Write a config for this host, check one, or convert a shared-plugin one",
    "forget": "Erase what this node remembers of a NIC that was removed or mended",
    "cleanup": "After an uninstall, remove the driver's IPAddresses and node labels",
    "peer": "Run one end of `selftest`, which starts this in its pods",
    "demo": "Claim a NIC on this machine, with no cluster, hardware or root",
}
_SHARED_PLUGIN_FLAGS = ("config-file", "use-cdi", "kubelet-root-dir")
PLUGIN = "kubectl rdma"
_SWITCHES = ("--unhealthy", "--summary", "--watch", "-w", "--wait", "--bandwidth", "--help", "-h")


def main(arguments: Sequence[str] | None = None) -> int:
    return _guard(_run, sys.argv[1:] if arguments is None else arguments)


def kubectl_plugin() -> int:
    """Runs `kubectl rdma`, which is `status` unless it names another command."""
    return _guard(_run_plugin, sys.argv[1:])


def split_command(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Takes out the first word that is no flag or flag's value, since kubectl allows any order."""
    for n, (before, word) in enumerate(pairwise(["", *arguments])):
        is_value = before.startswith("-") and "=" not in before and before not in _SWITCHES
        attached = not before.startswith("--") and len(before) > len("-o")
        if not word.startswith("-") and (attached or not is_value) and not flags.is_boolean(word):
            return word, [*arguments[:n], *arguments[n + 1 :]]
    return "", list(arguments)


def load(program: str, name: str) -> tuple[ModuleType, flags.Parser]:
    """Returns a command's module and its parser."""
    command = importlib.import_module(f"dra_driver.cli.{name}")
    parser = flags.Parser(prog=f"{program} {name}", description=COMMANDS[name], allow_abbrev=False)
    command.configure(parser)
    flags.add_logging(parser)
    flags.tolerate_common(parser)
    return command, parser


def _guard(run: Callable[[list[str]], int], arguments: Sequence[str]) -> int:
    # gRPC's core would log each closed connection, in a format of its own.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):  # sysfs can hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = run(list(arguments))
        sys.stdout.flush()
        return status
    except Error as error:
        lines = map(logs.printable, str(error).splitlines())
        print("rdma-dra:", "\n".join(lines), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `rdma-dra devices | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run_plugin(arguments: list[str]) -> int:
    if {"--version", "-version"}.intersection(arguments):
        return _run(arguments)
    name, rest = split_command(arguments)
    if name == "help" or (not name and {"-h", "--help"}.intersection(rest)):
        print(_usage(PLUGIN, CLUSTER_COMMANDS), "With no command, it runs status.", sep="\n")
        return 0
    if name and name not in CLUSTER_COMMANDS:
        local = f". Run `rdma-dra {name}` on a node" if name in COMMANDS else ""
        hint = local or did_you_mean(name, CLUSTER_COMMANDS)
        raise UsageError(f"unknown command {name}{hint or '. Use ' + ', '.join(CLUSTER_COMMANDS)}")
    return _call(PLUGIN, name or "status", rest)


def _run(arguments: list[str]) -> int:
    if {"--version", "-version"}.intersection(arguments):
        print(f"rdma-dra {__version__}")
        return 0
    if _stands_in_for_shared_plugin(arguments):
        arguments.insert(0, "node")
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_usage("rdma-dra", COMMANDS), file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    name, *rest = arguments
    if name not in COMMANDS:
        hint = (
            ". Flags follow the command" if name.startswith("-") else did_you_mean(name, COMMANDS)
        )
        raise UsageError(f"unknown command {name}{hint or '. Use ' + ', '.join(COMMANDS)}")
    return _call("rdma-dra", name, rest)


def _call(program: str, name: str, arguments: list[str]) -> int:
    command, parser = load(program, name)
    options = parser.parse(arguments)
    logs.configure(options.log_level, options.log_format)
    status: int = command.run(options)
    return status


def _stands_in_for_shared_plugin(arguments: list[str]) -> bool:
    """That plugin's DaemonSet gives no command, so only its image needs changing."""
    if not arguments:
        return shared_plugin.DEFAULT_PATH.exists()
    first = arguments[0]
    return first.startswith("-") and first.lstrip("-").partition("=")[0] in _SHARED_PLUGIN_FLAGS


def _usage(program: str, commands: Mapping[str, str]) -> str:
    rows = "\n".join(f"  {name:<12}{summary}" for name, summary in commands.items())
    return (
        f"usage: {program} COMMAND [FLAGS]\n\nGives Kubernetes pods RDMA NICs.\n\n"
        f"{rows}\n\n`{program} COMMAND --help` lists its flags. "
        "Each that takes a value is also a variable: --log-level is RDMA_DRA_LOG_LEVEL."
    )
