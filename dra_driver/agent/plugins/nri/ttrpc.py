"""Unary ttrpc calls over NRI's multiplexed socket.

The socket carries frames, each a piece of one channel's byte stream. A channel's stream is a run of
ttrpc messages, whose boundaries need not match the frames'.
"""

import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from google.protobuf.message import DecodeError

from dra_driver.model import Error
from dra_driver.rpc import ttrpc_pb2

MAX_MESSAGE = 4 << 20
_FRAME = struct.Struct(">II")  # channel, length
_MESSAGE = struct.Struct(">IIBB")  # length, stream, kind, flags
_MAX_FRAME = _MESSAGE.size + MAX_MESSAGE
# The runtime reads a frame into a buffer of this size, and drops the connection if it overflows.
SENT_FRAME = 4096


class Channel(IntEnum):
    """Channel is one of the two byte streams that share the socket."""

    PLUGIN = 1  # the runtime's calls to the plugin
    RUNTIME = 2  # the plugin's calls to the runtime


class Kind(IntEnum):
    """Kind tells a request from a response."""

    REQUEST = 1
    RESPONSE = 2


class Code(IntEnum):
    """Code is the gRPC status of a response."""

    # Never DEADLINE_EXCEEDED: the runtime may take that for a dead plugin, and start the pod.
    FAILED = 2
    UNIMPLEMENTED = 12


class ProtocolError(Error):
    """The stream cannot be trusted any further."""


@dataclass(frozen=True, slots=True)
class Message:
    """Message is one whole request or response, with its body still encoded."""

    channel: int
    stream: int  # pairs a response with its request
    kind: int
    body: bytes

    def encode(self) -> bytes:
        if len(self.body) > MAX_MESSAGE:
            raise ProtocolError(f"a message of {len(self.body)} bytes is too large for ttrpc")
        data = _MESSAGE.pack(len(self.body), self.stream, self.kind, 0) + self.body
        pieces = (data[start : start + SENT_FRAME] for start in range(0, len(data), SENT_FRAME))
        return b"".join(_FRAME.pack(self.channel, len(piece)) + piece for piece in pieces)

    def request(self) -> ttrpc_pb2.Request:
        try:
            return ttrpc_pb2.Request.FromString(self.body)
        except DecodeError as error:
            raise ProtocolError("a ttrpc request is malformed") from error

    def response(self) -> ttrpc_pb2.Response:
        try:
            return ttrpc_pb2.Response.FromString(self.body)
        except DecodeError as error:
            raise ProtocolError("a ttrpc response is malformed") from error


class Decoder:
    """Decoder turns bytes, cut anywhere, into messages. It refuses a length before buffering it."""

    def __init__(self) -> None:
        self._socket = bytearray()
        self._channels = {int(channel): bytearray() for channel in Channel}

    def feed(self, data: bytes) -> list[Message]:
        self._socket += data
        messages: list[Message] = []
        for channel, piece in self._frames():
            if channel in self._channels:  # the runtime also ignores channels that it does not know
                self._channels[channel] += piece
                messages += self._messages(channel)
        return messages

    def _frames(self) -> Iterator[tuple[int, bytes]]:
        while len(self._socket) >= _FRAME.size:
            channel, length = _FRAME.unpack_from(self._socket)
            if (piece := _take(self._socket, _FRAME.size, length, _MAX_FRAME)) is None:
                return
            yield channel, piece

    def _messages(self, channel: int) -> Iterator[Message]:
        buffer = self._channels[channel]
        while len(buffer) >= _MESSAGE.size:
            length, stream, kind, _ = _MESSAGE.unpack_from(buffer)
            if (body := _take(buffer, _MESSAGE.size, length, MAX_MESSAGE)) is None:
                return
            yield Message(channel, stream, kind, body)


def _take(buffer: bytearray, header: int, length: int, limit: int) -> bytes | None:
    """Removes a header and the `length` bytes after it, once they have all come."""
    if length > limit:
        raise ProtocolError(f"the peer announced {length} bytes, over ttrpc's limit of {limit}")
    if len(buffer) < header + length:
        return None
    taken = bytes(buffer[header : header + length])
    del buffer[: header + length]
    return taken


class Connection:
    """Connection is either end of the socket, for use by one thread."""

    def __init__(self, handle: socket.socket) -> None:
        self._socket = handle
        self._stream = -1

    def messages(self) -> Iterator[Message]:
        """Ends when the peer closes."""
        decoder = Decoder()
        while data := self._socket.recv(65536):
            yield from decoder.feed(data)

    def call(self, channel: Channel, request: ttrpc_pb2.Request) -> int:
        """Returns the stream on which the response will come."""
        self._stream += 2  # a caller's streams are odd, and rise
        self._send(Message(channel, self._stream, Kind.REQUEST, request.SerializeToString()))
        return self._stream

    def answer(self, request: Message, payload: bytes) -> None:
        self._respond(request, ttrpc_pb2.Response(status=ttrpc_pb2.Status(), payload=payload))

    def refuse(self, request: Message, code: Code, message: str) -> None:
        status = ttrpc_pb2.Status(code=code, message=message)
        self._respond(request, ttrpc_pb2.Response(status=status))

    def _respond(self, request: Message, response: ttrpc_pb2.Response) -> None:
        body = response.SerializeToString()
        self._send(Message(request.channel, request.stream, Kind.RESPONSE, body))

    def _send(self, message: Message) -> None:
        self._socket.sendall(message.encode())
