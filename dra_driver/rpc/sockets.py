"""gRPC over Unix sockets. Services are bound from their descriptors, so need no generated code."""

import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from dra_driver.model import Error
from dra_driver.runtime.signals import Signal
from dra_driver.runtime.workers import Workers

MAX_PATH_BYTES = 107
# Each open stream keeps a worker. Calls beyond the workers wait, and those beyond that are refused.
_WORKERS, _CALLS = 128, 1024
# Go's gRPC server rejects the authority that grpcio derives from a socket path.
_CHANNEL_OPTIONS = [("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0)]


def handler(
    service: ServiceDescriptor, servicer: object, *, package: str = ""
) -> grpc.GenericRpcHandler:
    """Routes each RPC to the servicer's method of that name.

    `package` serves the same messages under another version of the API.
    """
    methods = {}
    for method in service.methods:
        streams = method.server_streaming
        kind = (
            grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
        )
        methods[method.name] = kind(getattr(servicer, method.name), *_codec(method, serving=True))
    name = f"{package}.{service.name}" if package else service.full_name
    return grpc.method_handlers_generic_handler(name, methods)


class Server:
    """Server serves `handlers` at each path. Like a file, it is open from construction to `stop`.

    A server's thread wakes five times a second, so sockets that can share one should.
    """

    def __init__(self, paths: Sequence[Path], handlers: Sequence[grpc.GenericRpcHandler]) -> None:
        self._paths = paths
        workers = cast(ThreadPoolExecutor, Workers("rpc", _WORKERS))  # gRPC only calls `submit`.
        self._server = grpc.server(workers, list(handlers), maximum_concurrent_rpcs=_CALLS)
        try:
            for path in paths:
                self._listen(path)
        except Error:
            self._server.start()  # only a server that has run gives up its sockets
            self._server.stop(0).wait()
            raise
        self._server.start()

    def is_reachable(self) -> bool:
        """Returns False once someone has deleted a socket."""
        return all(os.access(path, os.F_OK) for path in self._paths)

    def stop(self, grace: float = 0) -> None:
        """Lets calls finish for `grace` seconds, and removes the sockets."""
        self._server.stop(grace).wait()
        for path in self._paths:
            path.unlink(missing_ok=True)

    def _listen(self, path: Path) -> None:
        if len(os.fsencode(path)) > MAX_PATH_BYTES:
            raise Error(
                f"the socket path {path} is longer than {MAX_PATH_BYTES} bytes: "
                "give --kubelet-dir a shorter path"
            )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._server.add_insecure_port(f"unix:{path}")
        except (OSError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "bind failed"
            raise Error(
                f"cannot listen on {path} ({cause}): check that --kubelet-dir is the kubelet's "
                "root directory and is mounted read-write"
            ) from error


def wakeups(
    context: grpc.ServicerContext, *triggers: Signal, resync: float, debounce: float = 0
) -> Iterator[None]:
    """Paces a streaming call as the runner paces a loop, and returns when the call has ended."""
    wake, ended = threading.Event(), threading.Event()

    def end() -> None:
        ended.set()
        wake.set()

    if not context.add_callback(end):
        return
    with ExitStack() as connections:
        for trigger in triggers:
            connections.enter_context(trigger.connected(wake))
        while True:
            wake.clear()
            if ended.is_set():
                return
            yield
            if wake.wait(resync):
                ended.wait(debounce)


def listening(path: Path) -> bool | None:
    """Returns whether a process accepts connections at a socket. None if we may not find out."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            return False
        except OSError:
            return None
    return True


def channel(path: Path) -> grpc.Channel:
    # A shared subchannel would carry its reconnect back-off over to the next channel.
    options = [*_CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"unix:{path}", options)


def stub(channel: grpc.Channel, service: ServiceDescriptor, name: str) -> Callable[..., Any]:
    method = service.methods_by_name[name]
    kind = channel.unary_stream if method.server_streaming else channel.unary_unary
    return kind(f"/{service.full_name}/{name}", *_codec(method, serving=False))


def _codec(method: MethodDescriptor, *, serving: bool) -> tuple[Any, Any]:
    request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    if serving:
        return request.FromString, response.SerializeToString
    return request.SerializeToString, response.FromString
