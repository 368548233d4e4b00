"""The three parsers of what others send us: LLDP, management packets and probes."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from dra_driver.cli import fabric
from dra_driver.fabric import documents, overview, picture
from dra_driver.fabric.api import Neighbour, PathTest, ProbeFault, ProbeSpec, plain
from dra_driver.fabric.probe import packets
from dra_driver.fabric.probe.packets import Address, Packet
from dra_driver.fabric.topology import lldp, smp
from tests.support import fabrics

ETHERNET = lldp.NEAREST_BRIDGE + bytes(6) + b"\x88\xcc"
NASTY = [b"\x1b[2Jleaf\n", b'"];x--y[<script>&', "a\u202eb\uffff".encode(), b"\xff" * 255, b"\\"]
words = st.binary(max_size=255) | st.sampled_from(NASTY) | st.text(max_size=60).map(str.encode)


def field(kind, value):
    return (kind << 9 | len(value)).to_bytes(2) + value


def frame(chassis=b"\x04\x02\0\0\0\0\x01", port=b"\x05swp7", seconds=120, rest=b""):
    return ETHERNET + field(1, chassis) + field(2, port) + field(3, seconds.to_bytes(2)) + rest


def assert_plain(neighbour):
    for text in (neighbour.id, neighbour.name, neighbour.port, *neighbour.uplinks):
        assert text.isprintable() and len(text.encode()) <= 64


def test_an_announcement_gives_the_switch_and_its_port():
    announcement = lldp.parse(
        frame(rest=field(5, b"leaf1") + field(127, b"vendor") + field(0, b""))
    )
    assert announcement == (Neighbour("02:00:00:00:00:01", "leaf1", "swp7"), 120, None)


def test_a_port_that_is_known_by_its_mac_goes_by_its_description():
    announcement = lldp.parse(frame(port=b"\x03" + bytes(6), rest=field(4, b"Ethernet4")))
    assert announcement.neighbour.port == "Ethernet4"


@pytest.mark.parametrize("name", [b"sonic", b"Quantum Mellanox Technologies", b""])
def test_a_switch_with_its_factory_name_goes_by_its_id(name):
    assert lldp.parse(frame(rest=field(5, name))).neighbour.switch == "02:00:00:00:00:01"


@pytest.mark.parametrize(
    "data",
    [
        frame(rest=field(7, b"\0\x94\0\x80")),
        frame(rest=field(5, b"leaf1")[:-1]),
        frame(chassis=b"\x04"),
        bytes(6) + frame()[6:],
        ETHERNET + field(2, b"\x05a") + field(1, b"\x07a") + field(3, b"\0\1"),
    ],
    ids=["a host", "cut short", "no chassis", "forwarded", "out of order"],
)
def test_what_is_not_a_switchs_announcement_is_dropped(data):
    assert lldp.parse(data) is None


@given(st.binary(max_size=300), st.integers(0, 60))
def test_no_frame_breaks_the_lldp_parser(noise, keep):
    if announcement := lldp.parse(frame(rest=field(5, b"leaf1"))[:keep] + noise):
        assert_plain(announcement.neighbour)


@given(st.integers(0, 7), words, words, words)
def test_a_switchs_text_stays_text_all_the_way_to_each_output(subtype, chassis, port, name):
    announcement = lldp.parse(
        frame(bytes([subtype]) + chassis, bytes([subtype]) + port, 1, field(5, name))
    )
    end = announcement.neighbour if announcement else Neighbour("id", plain(name))
    assert_plain(end)
    statuses = fabrics.rails(1, 3, 2)
    fabrics.change(statuses, "n0/nic0", neighbour=end)
    stored = {n: json.loads(json.dumps(documents.write_status(r))) for n, r in statuses.items()}
    assert {n: documents.read_status(each) for n, each in stored.items()} == statuses
    found = overview.build(statuses, {}, {})
    assert fabric.text(found).replace("\n", "").isprintable()
    drawing = ElementTree.fromstring(picture.svg(found))
    assert {each.tag.partition("}")[2] for each in drawing.iter()} == {
        *["svg", "g", "rect", "line", "text", "title"]
    }
    assert end.switch in [each.text for each in drawing.iter()]
    bare = picture.dot(found).replace("\\\\", "").replace('\\"', "")
    assert "".join(bare.split('"')[::2]).count("--") == 6


def test_what_another_node_reports_is_cleaned_too():
    nic = {"unprobed": "\x1b[2Jx", "neighbour": {"id": "a\nb"}, "paths": {"p": "later"}}
    [read] = documents.read_status({"version": 1, "nics": {"d": nic}}).nics.values()
    assert (read.unprobed, read.neighbour.id, read.paths) == ("[2Jx", "ab", {})
    assert not documents.read_status({"version": 2, "nics": {"d": nic}}).nics


def test_the_json_keeps_the_crds_keys_and_leaves_out_a_nics_empty_fields():
    nic = {"rdmaDevice": "mlx5_0", "episode": "e2", "verdict": "e1"}
    status = {"version": 1, "probes": "report", "nics": {"d": nic}, "surveys": {}, "podNics": {}}
    later = {"d": nic | {"later": 1, "down": False, "neighbour": {"name": "no ID"}}}
    assert documents.write_status(documents.read_status(status | {"nics": later})) == status
    spec = {"version": 1, "peers": {}, "inquiries": {"t": {"d": {}}}, "verdicts": {"d": {}}}
    read = documents.read_spec({"probes": spec})
    assert read == ProbeSpec({}, {"t": {"d": PathTest("", {}, 1)}}, {"d": ProbeFault("", ())})
    assert documents.write_spec(read).keys() == {
        *spec,
        "bandwidthTests",
        "bandwidthFaults",
        "usualQos",
    }
    assert documents.read_spec({"probes": spec | {"version": 2}}) == ProbeSpec()


def test_the_cleaning_and_the_keys_go_with_a_type_into_any_document():
    adapter = TypeAdapter(tuple[Neighbour, ProbeFault])
    read = adapter.validate_json(json.dumps([{"id": "x" * 99}, {"episode": "e\n1"}]))
    assert read == adapter.validate_python(read) == (Neighbour("x" * 64), ProbeFault("e1"))
    assert json.loads(adapter.dump_json(read))[1]["episode"] == "e1"


@pytest.mark.parametrize("child", ["probe_child", "query_child"])
def test_a_child_process_saves_the_memory_of_pydantic(child):
    code = f"import sys, dra_driver.agent.fabric.{child}; sys.exit('pydantic_core' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def reply(request, data, status=0x8000):
    head = request[:3] + b"\x81" + status.to_bytes(2) + request[6:8] + b"\1\2\3\4" + request[12:64]
    return head + data.ljust(64, b"\0")[:64] + request[128:]


@given(
    st.integers(0, 2**32 - 1), st.lists(st.integers(1, 255), max_size=63), st.binary(max_size=64)
)
def test_only_a_successful_answer_to_our_own_request_is_read(transaction, route, data):
    request = smp.request(transaction, smp.NODE_INFO, route)
    assert (len(request), request[3], request[7]) == (256, 1, len(route))
    assert list(request[129 : 129 + len(route)]) == route
    assert smp.payload(reply(request, data), transaction, smp.NODE_INFO) == data.ljust(64, b"\0")
    for wrong in (request, reply(request, data, 0x800C), reply(request, data)[:100]):
        assert smp.payload(wrong, transaction, smp.NODE_INFO) is None
    assert smp.payload(reply(request, data), transaction ^ 1, smp.NODE_INFO) is None
    assert smp.payload(reply(request, data), transaction, smp.PORT_INFO) is None


@given(st.lists(words | st.none(), min_size=1, max_size=8), st.integers(0, 255))
def test_no_switch_breaks_the_walk_or_keeps_it_going(answers, ports):
    asked = []

    def transport(request):
        asked.append(request)
        data = answers[len(asked) % len(answers)]
        if len(asked) == 1:
            data = bytes([1, 1, 2, ports]) + (data or b"")
        return b"" if data is None else reply(request, data)

    assert_plain(smp.Walk(transport, 1).neighbour())
    assert len(asked) <= 2 + 2 * ports and {request[3] for request in asked} == {1}


@given(st.booleans(), st.integers(0, packets.MAX_KEY), st.integers(0, 2**64 - 1), st.binary())
def test_a_probe_reads_back_as_it_was_written(answer, key, sequence, padding):
    packet = Packet(answer, key, sequence)
    assert packets.parse(packet.encode() + padding) == packet
    assert packets.parse(packet.encode()[:-1]) is None


@given(st.binary(max_size=40) | st.binary(max_size=30).map(b"rdra\1".__add__))
def test_no_datagram_breaks_the_probe_parser(data):
    if packet := packets.parse(data):
        assert (packet.encode()[:6], packet.encode()[8:]) == (data[:6], data[8:20])


@given(st.text(max_size=30) | st.from_regex(r"[0-9.:a-f]{1,12},[0-9]{1,8},[0-9a-f]{1,8},1024"))
def test_an_address_is_refused_or_reads_back_the_same(text):
    assert (found := packets.address(text)) is None or packets.address(str(found)) == found


@pytest.mark.parametrize(
    "text",
    [
        "224.0.0.1,5,1,1024",
        "255.255.255.255,5,1,1024",
        "49152,5,1,1024",
        "7,1,1,1024",
        "7,5,80010000,1024",
    ],
)
def test_no_node_can_aim_our_probes_at_a_group_or_a_management_queue(text):
    assert packets.address(text) is None
    assert packets.address("fd00::7,5,1,1024") == Address("fd00::7", 5, 1, 1024)
