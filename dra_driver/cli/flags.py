"""The flags that commands share. Each is also the variable RDMA_DRA_<FLAG>."""

import argparse
import contextlib
import dataclasses
import os
import re
import socket
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from dra_driver.config import shared_plugin
from dra_driver.config.schema import did_you_mean
from dra_driver.model import UsageError

T = TypeVar("T")

_NODE_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9]([a-z0-9.-]*[a-z0-9])?")
_BOOLEANS = ("true", "t", "1", "false", "f", "0")
_COMMON = (
    "host-root",
    "config",
    "kubeconfig",
    "node-name",
    "mode",
    "kubelet-dir",
    "cdi-dir",
    "nri-socket",
    "http-address",
)


class Parser(argparse.ArgumentParser):
    """Parser raises UsageError for a bad flag, with the one that was probably meant."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(
            f"{message}{'' if message.endswith('?') else '.'} See `{self.prog} --help`"
        )

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        # A switch must not take the NODE of `--wait NODE` for its value.
        words = [
            f"{word}=true" if self._is_switch(word) and not is_boolean(after) else word
            for word, after in pairwise([*arguments, ""])
        ]
        options, unknown = self.parse_known_intermixed_args(words)
        if unknown:
            hint = did_you_mean(unknown[0].partition("=")[0], self._option_string_actions)
            self.error(f"unknown argument {unknown[0]}{hint}")
        return options

    def flags(self) -> dict[str, argparse.Action]:
        """Returns each flag that --help shows, under each of its names."""
        actions = self._option_string_actions.items()
        return {name: action for name, action in actions if action.help != argparse.SUPPRESS}

    def operands(self) -> list[argparse.Action]:
        return self._get_positional_actions()

    def _is_switch(self, word: str) -> bool:
        action = self._option_string_actions.get(word)
        return action is not None and action.const is True and action.nargs == "?"


def add(
    parser: argparse.ArgumentParser,
    *names: str,
    help: str,
    default: str | None = None,
    type: Callable[[str], Any] = str,
    **options: Any,
) -> None:
    """Adds a flag. Its first long name also names its variable."""
    flag = next(name for name in names if name.startswith("--")).removeprefix("--")
    variable = f"RDMA_DRA_{flag.upper().replace('-', '_')}"
    from_environment = os.environ.get(variable)

    def convert(text: str) -> Any:
        try:
            return type(text)
        except ValueError as error:
            origin = f" (from ${variable})" if text is from_environment else ""
            raise argparse.ArgumentTypeError(f"{text!r}{origin} {error}") from None

    help += f" (default: {default})" if default else ""
    parser.add_argument(
        *names, type=convert, default=from_environment or default, help=help, **options
    )


def add_choice(
    parser: argparse.ArgumentParser, *names: str, choices: Sequence[str], help: str
) -> None:
    """The first choice is the default."""

    def choose(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"is not one of {', '.join(choices)}{did_you_mean(text, choices)}")
        return text.lower()

    add(parser, *names, type=choose, default=choices[0], metavar="|".join(choices), help=help)


def add_switch(parser: argparse.ArgumentParser, *names: str, help: str, on: bool = False) -> None:
    """Adds a flag that stands alone, or takes true or false as Go's do."""
    default = "true" if on else "false"
    add(
        parser,
        *names,
        type=_boolean,
        default=default,
        nargs="?",
        const=True,
        metavar="BOOL",
        help=help,
    )


def add_host_root(parser: argparse.ArgumentParser) -> None:
    add(
        parser,
        "--host-root",
        type=_directory,
        default="/",
        metavar="DIR",
        help="where the host's sys/, dev/ and proc/ are, or a file from `doctor --bundle`",
    )


def add_host(parser: argparse.ArgumentParser) -> None:
    add_host_root(parser)
    add(
        parser,
        "--config",
        "--config-file",
        "-config-file",
        type=Path,
        default=str(shared_plugin.DEFAULT_PATH) if shared_plugin.DEFAULT_PATH.exists() else None,
        metavar="FILE",
        help="a NodeConfig, or a k8s-rdma-shared-dev-plugin config.json",
    )


def add_kubelet_dir(parser: argparse.ArgumentParser) -> None:
    names = ("--kubelet-dir", "--kubelet-root-dir", "-kubelet-root-dir")
    text = "the kubelet's root directory"
    add(parser, *names, type=_absolute, default="/var/lib/kubelet", metavar="DIR", help=text)


def add_runtime(parser: argparse.ArgumentParser) -> None:
    add_choice(
        parser, "--mode", choices=("both", "dra", "device-plugin"), help="which APIs to serve"
    )
    add_kubelet_dir(parser)
    for names, default, metavar, text in (
        (("--cdi-dir",), "/var/run/cdi", "DIR", "where the runtime reads CDI specs"),
        (("--nri-socket",), "/var/run/nri/nri.sock", "FILE", "the runtime's NRI socket"),
    ):
        add(parser, *names, type=_absolute, default=default, metavar=metavar, help=text)


def add_node_name(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("NODE_NAME") or socket.gethostname().lower()
    text = "this node's name; also $NODE_NAME"
    add(parser, "--node-name", type=node_name, default=default, metavar="NAME", help=text)


def add_kubeconfig(parser: argparse.ArgumentParser) -> None:
    text = (
        "the kubeconfig (default: $KUBECONFIG, then the pod's service account, then ~/.kube/config)"
    )
    add(parser, "--kubeconfig", metavar="FILE", help=text)


def add_http(parser: argparse.ArgumentParser) -> None:
    text = "serve /healthz, /readyz and /metrics on this address"
    add(parser, "--http-address", type=_address, metavar="HOST:PORT", help=text)


def add_logging(parser: argparse.ArgumentParser) -> None:
    levels = ("info", "debug", "warning", "error")
    add_choice(parser, "--log-level", choices=levels, help="the lowest level to log")
    add_choice(parser, "--log-format", choices=("text", "json"), help="the format of log lines")


def add_output(parser: argparse.ArgumentParser) -> None:
    add_choice(parser, "-o", "--output", choices=("table", "json"), help="the output's format")


def tolerate_common(parser: argparse.ArgumentParser) -> None:
    """Lets a script give one set of flags to every command, as it can with the variables."""
    for flag in _COMMON:
        with contextlib.suppress(argparse.ArgumentError):  # the command has it already
            parser.add_argument(f"--{flag}", dest="unused", help=argparse.SUPPRESS)


def collect(options: argparse.Namespace, kind: type[T]) -> T:
    """Returns the dataclass `kind`, with each field from the flag of its name."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: getattr(options, field.name) for field in fields})


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def _directory(text: str) -> Path:
    if Path(text).is_file():
        from dra_driver.doctor import bundle  # The agent starts faster without it.

        return bundle.unpack(Path(text))
    if not Path(text).is_dir():
        raise ValueError("is not a directory")
    return _absolute(text)


def is_boolean(text: str) -> bool:
    return text.lower() in _BOOLEANS


def _boolean(text: str) -> bool:
    if not is_boolean(text):
        raise ValueError("is neither true nor false")
    return text.lower() in ("true", "t", "1")


def node_name(text: str) -> str:
    if not _NODE_NAME.fullmatch(text):
        raise ValueError("is not a node name: give it as `kubectl get nodes` shows it")
    return text


def whole_number(low: int, high: int, unit: str = "") -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise ValueError(f"is not a whole number{unit and ' of '}{unit} from {low} to {high}")
        return int(text)

    return convert


def _address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise ValueError("is not HOST:PORT, such as 127.0.0.1:8080 or :8080")
    return host.strip("[]"), int(port)
