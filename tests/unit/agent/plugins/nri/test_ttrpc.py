import contextlib
import itertools
import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.agent.plugins.nri import ttrpc
from dra_driver.rpc import ttrpc_pb2

seeded = settings(derandomize=True, deadline=None, database=None)
bodies = st.binary(max_size=64) | st.integers(4000, 9000).map(lambda size: b"x" * size)
messages = st.builds(
    ttrpc.Message, st.sampled_from([1, 2]), st.integers(0, 2**32 - 1), st.integers(1, 3), bodies
)
cuts = st.lists(st.integers(1, 5000), min_size=1, max_size=6)


def pieces(data, sizes):
    start = 0
    for size in itertools.cycle(sizes):
        if start >= len(data):
            return
        yield data[start : start + size]
        start += size


def frame(channel, data):
    return struct.pack(">II", channel, len(data)) + data


def unframed(message):
    return struct.pack(">IIBB", len(message.body), message.stream, message.kind, 0) + message.body


def decode(chunks):
    decoder = ttrpc.Decoder()
    return [message for chunk in chunks for message in decoder.feed(chunk)]


def test_the_bytes_on_the_wire():
    wire = bytes.fromhex("00000002 0000000c" + "00000002 00000007 01 00") + b"hi"
    assert ttrpc.Message(2, 7, 1, b"hi").encode() == wire


@seeded
@given(st.lists(messages, max_size=5), cuts)
def test_messages_survive_any_cutting_of_the_socket(sent, sizes):
    assert decode(pieces(b"".join(message.encode() for message in sent), sizes)) == sent


@seeded
@given(st.lists(messages, max_size=5), cuts)
def test_channels_interleave_at_any_frame_boundary(sent, sizes):
    by_channel = {n: [message for message in sent if message.channel == n] for n in (1, 2)}
    streams = [
        [frame(channel, piece) for piece in pieces(b"".join(map(unframed, own)), sizes)]
        for channel, own in by_channel.items()
    ]
    received = decode(itertools.chain(*itertools.zip_longest(*streams, fillvalue=frame(9, b"?"))))
    for channel, own in by_channel.items():
        assert [message for message in received if message.channel == channel] == own


@seeded
@given(messages)
def test_no_frame_overflows_the_runtimes_buffer(message):
    data = message.encode()
    while data:
        _, length = struct.unpack_from(">II", data)
        assert length <= 4096
        data = data[8 + length :]


@seeded
@given(st.lists(st.binary(max_size=40) | st.binary(max_size=40).map(lambda data: frame(1, data))))
def test_noise_raises_nothing_but_a_protocol_error(chunks):
    with contextlib.suppress(ttrpc.ProtocolError):
        for message in decode(chunks):
            message.request()


@pytest.mark.parametrize(
    "header",
    [
        struct.pack(">II", 1, ttrpc.MAX_MESSAGE + 11),
        frame(1, struct.pack(">IIBB", ttrpc.MAX_MESSAGE + 1, 1, 1, 0)),
    ],
    ids=["frame", "message"],
)
def test_too_great_a_length_is_refused_from_its_header(header):
    with pytest.raises(ttrpc.ProtocolError, match="limit"):
        decode([header])


def test_the_largest_message_passes_and_no_larger_is_sent():
    largest = ttrpc.Message(1, 1, 1, bytes(ttrpc.MAX_MESSAGE))
    assert decode([frame(1, unframed(largest))]) == [largest]
    with pytest.raises(ttrpc.ProtocolError):
        ttrpc.Message(1, 1, 1, largest.body + b"x").encode()


def test_responses_come_on_the_streams_of_their_calls():
    left, right = socket.socketpair()
    with left, right:
        caller, server = ttrpc.Connection(left), ttrpc.Connection(right)
        streams = [
            caller.call(ttrpc.Channel.PLUGIN, ttrpc_pb2.Request(method=name)) for name in "ab"
        ]
        first, second = itertools.islice(server.messages(), 2)
        server.refuse(second, ttrpc.Code.FAILED, "no")
        server.answer(first, b"yes")
        right.close()
        responses = {message.stream: message.response() for message in caller.messages()}
    assert streams == [1, 3]
    assert (responses[1].status.code, responses[1].payload) == (0, b"yes")
    assert (responses[3].status.code, responses[3].status.message) == (2, "no")
