"""The `rdma-dra` command. Only the module of the command that is run gets imported."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from dra_driver import __version__
from dra_driver.cli import flags
from dra_driver.config import shared_plugin
from dra_driver.config.schema import did_you_mean
from dra_driver.model import Error, UsageError
from dra_driver.service import logs

# Each is a module here, with configure(parser) and run(options) -> exit status.
COMMANDS = {
    "node": "Run the node agent",
    "controller": "Run the controller, which explains stuck pods and failed devices",
    "status": "Show the cluster's RDMA devices, their health and their holders",
    "devices": "List this host's RDMA devices, and why any is not offered",
    "doctor": "Check this node, or a pod from the inside, and name the cure",
    "config": "Write a config for this host, check one, or convert a shared-plugin one",
    "forget": "Erase what this node remembers of a NIC that was removed or mended",
    "demo": "Claim a NIC on this machine, with no cluster, hardware or root",
}
_SHARED_PLUGIN_FLAGS = ("config-file", "use-cdi", "kubelet-root-dir")


def main(arguments: Sequence[str] | None = None) -> int:
    # gRPC's core would log each closed connection, in a format of its own.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):  # sysfs can hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(list(sys.argv[1:] if arguments is None else arguments))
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


def kubectl_plugin() -> int:
    """Runs `kubectl rdma`, with or without the word `status`."""
    arguments = sys.argv[1:]
    return main(arguments if arguments[:1] == ["status"] else ["status", *arguments])


def _run(arguments: list[str]) -> int:
    if {"--version", "-version"}.intersection(arguments):
        print(f"rdma-dra {__version__}")
        return 0
    if _stands_in_for_shared_plugin(arguments):
        arguments.insert(0, "node")
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_usage(), file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    name, *rest = arguments
    if name not in COMMANDS:
        hint = (
            ". Flags follow the command" if name.startswith("-") else did_you_mean(name, COMMANDS)
        )
        raise UsageError(f"unknown command {name}{hint or f'. Use {_names()}'}")
    command = importlib.import_module(f"dra_driver.cli.{name}")
    parser = flags.Parser(prog=f"rdma-dra {name}", description=COMMANDS[name], allow_abbrev=False)
    command.configure(parser)
    flags.add_logging(parser)
    flags.tolerate_common(parser)
    options = parser.parse(rest)
    logs.configure(options.log_level, options.log_format)
    status: int = command.run(options)
    return status


def _stands_in_for_shared_plugin(arguments: list[str]) -> bool:
    """That plugin's DaemonSet gives no command, so only its image needs changing."""
    if not arguments:
        return shared_plugin.DEFAULT_PATH.exists()
    first = arguments[0]
    return first.startswith("-") and first.lstrip("-").partition("=")[0] in _SHARED_PLUGIN_FLAGS


def _names() -> str:
    return ", ".join(COMMANDS)


def _usage() -> str:
    rows = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: rdma-dra COMMAND [FLAGS]\n\nGives Kubernetes pods RDMA NICs.\n\n"
        f"{rows}\n\n`rdma-dra COMMAND --help` lists its flags. "
        "Each is also a variable: --host-root is RDMA_DRA_HOST_ROOT."
    )
