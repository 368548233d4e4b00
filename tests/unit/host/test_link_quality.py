"""Seeded property tests of the parsers of DCB, ethtool, devlink, module memory and LLDP's PFC."""

import random
import struct

import pytest

from dra_driver.fabric.topology import lldp
from dra_driver.host import link_quality, optics
from dra_driver.host.net import dcb, devlink, ethtool_netlink, netlink

ROUNDS = 200


@pytest.fixture(params=range(3))
def rng(request):
    return random.Random(request.param)


def u64(*values):
    return struct.pack(f"={len(values)}Q", *values)


def damaged(rng, data):
    data = bytearray(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.5 else data)
    for _ in range(rng.randrange(6) if data else 0):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def test_dcb_settings_come_back_and_damage_gives_only_valid_ones(rng):
    for _ in range(ROUNDS):
        mask, other = rng.randrange(256), rng.random() < 0.3
        dscp = {(rng.randrange(64), rng.randrange(8)) for _ in range(rng.randrange(70))}
        apps = [(5, priority, value) for value, priority in dscp] + [(1, 3, 0x8915)] * other
        table = b"".join(netlink.pack({1: struct.pack("=BBH", *app)}) for app in apps)
        ieee = {1: rng.randbytes(59), 2: bytes([8, mask]) + rng.randbytes(134), 3: table}
        reply = bytes(4) + netlink.pack({1: b"eth0\0", 13: netlink.pack(ieee)})
        assert dcb.parse(reply) == (mask, tuple(sorted(dscp)), other)
        if found := dcb.parse(damaged(rng, reply)):
            assert all(value < 64 and priority < 8 for value, priority in found.dscp)
    assert dcb.parse(bytes(4) + netlink.pack({13: netlink.pack({3: b""})})) is None


def test_fec_and_pause_totals_come_back_and_a_missing_one_is_unknown(rng):
    for _ in range(ROUNDS):
        totals = [rng.choice([None, 0, rng.getrandbits(64)]) for _ in range(3)]
        lanes = [rng.getrandbits(60) for _ in range(rng.randrange(9))]
        nest = netlink.pack(
            {2 + i: b"" if n is None else u64(n, *lanes) for i, n in enumerate(totals)}
        )
        assert ethtool_netlink.parse_fec({5: nest}) == tuple(totals)
        pause = ethtool_netlink.parse_pause({3: b"\1", 4: b"\0", 5: nest})
        assert pause.enabled == {"receive": True, "send": False}
        assert [pause.frames.get(way) for way in ("send", "receive")] == totals[:2]
        found = ethtool_netlink.parse_fec({5: damaged(rng, nest)})
        assert all(n is None or 0 <= n < 2**64 for n in found)


def test_a_health_reporter_comes_back(rng):
    for _ in range(ROUNDS):
        state, errors = rng.randrange(2), rng.getrandbits(64)
        nest = netlink.pack({115: b"fw\0", 116: bytes([state]), 117: u64(errors), 118: u64(1)})
        names = {1: b"pci\0", 2: b"0000:01:00.0\0"}
        assert devlink.parse(names | {114: nest}) == (
            "pci",
            "0000:01:00.0",
            "fw",
            not state,
            errors,
        )
        found = devlink.parse(names | {114: damaged(rng, nest)})
        assert found is None or found.device == "0000:01:00.0"


# Each has the bytes that make it an optical module, its lanes, the places of its serial, heat,
# received and sent power and two warning levels, and its flags. A place is address, page, offset.
MODULES = {
    "SFF-8472": (
        {(0x50, 0, 0): 3, (0x50, 0, 92): 0x68},
        1,
        [(0x50, 0, 68), *((0x51, 0, offset) for offset in (96, 104, 102, 38, 4))],
        [(0x51, 0, offset) for offset in range(112, 118)],
    ),
    "SFF-8636": (
        {(0x50, 0, 0): 0x11, (0x50, 0, 2): 0, (0x50, 0, 147): 0, (0x50, 0, 220): 0x0C},
        4,
        [*((0x50, 0, offset) for offset in (196, 22, 34, 50)), (0x50, 3, 182), (0x50, 3, 132)],
        [(0x50, 0, offset) for offset in range(3, 22)],
    ),
    "CMIS": (
        {(0x50, 0, 0): 0x19, (0x50, 0, 2): 0, (0x50, 1, 160): 7},
        8,
        [(0x50, *at) for at in ((0, 166), (0, 14), (17, 186), (17, 154), (2, 198), (2, 132))],
        [*((0x50, 0, n) for n in range(8, 14)), *((0x50, 17, n) for n in range(134, 154))],
    ),
}


def memory_of(rng, cells, flags=()):
    """A stand-in for a module, with random bytes outside `cells`. It has the kernel's limits."""

    def memory(address, page, offset, length):
        assert offset // 128 == (offset + length - 1) // 128 and (offset >= 128 or not page)
        places = [(address, page, at) for at in range(offset, offset + length)]
        assert not set(places) & set(flags)
        return bytes(cells.setdefault(place, rng.randrange(256)) for place in places)

    return memory


@pytest.mark.parametrize("kind", MODULES)
def test_a_modules_values_come_back_and_its_flags_stay_unread(rng, kind):
    cells, lanes, (serial, heat, received, sent, low, high), flags = MODULES[kind]
    for _ in range(ROUNDS):
        memory = memory_of(rng, dict(cells), flags)
        found = optics.read(memory)
        assert found.serial == memory(*serial, 16)
        for place, value in ((heat, found.celsius), (high, found.high_celsius)):
            assert struct.pack(">h", round(value * 256)) == memory(*place, 2)
        for place, count, values in (
            (received, lanes, found.received),
            (sent, lanes, found.sent),
            (low, 1, [found.low_received]),
        ):
            packed = struct.pack(f">{count}H", *(round(watts * 1e7) for watts in values))
            assert packed == memory(*place, 2 * count)


@pytest.mark.parametrize(
    ("kind", "offset", "value"),
    [("SFF-8472", 92, 0), ("SFF-8472", 92, 0x58), ("SFF-8636", 147, 0xA0), ("CMIS", 2, 0x80)],
)
def test_copper_and_uncalibrated_modules_give_nothing(rng, kind, offset, value):
    assert optics.read(memory_of(rng, MODULES[kind][0] | {(0x50, 0, offset): value})) is None


def test_any_memory_gives_values_in_range(rng):
    for _ in range(ROUNDS):
        kind = rng.choice([3, 0x0D, 0x11, 0x18, 0x1E, rng.randrange(256)])
        if found := optics.read(memory_of(rng, {(0x50, 0, 0): kind})):
            assert -128 <= found.celsius < 128 and all(0 <= w < 0.007 for w in found.received)


def test_the_pfc_mask_is_found_among_other_fields_of_lldp(rng):
    def field(kind, value):
        return (kind * 512 + len(value)).to_bytes(2) + value

    head = lldp.NEAREST_BRIDGE + bytes(6) + lldp.ETHER_TYPE.to_bytes(2)
    head += field(1, b"\7leaf") + field(2, b"\5swp1") + field(3, b"\0\x78")
    for _ in range(ROUNDS):
        mask = rng.choice([None, 0, rng.randrange(256)])
        values = [b"\0\x80\xc2\x09" + rng.randbytes(21), b"\0\x12\x0f\x0b\1\2", b"\0\x80\xc2\x0b"]
        values += [] if mask is None else [b"\0\x80\xc2\x0b" + bytes([rng.randrange(256), mask])]
        rng.shuffle(values)
        frame = head + b"".join(field(127, value) for value in values)
        assert lldp.parse(frame).pfc == mask
        found = lldp.parse(damaged(rng, frame))
        assert found is None or found.pfc in (None, *range(256))


def test_pause_times_are_found_by_name():
    names = ("rx_prio3_pause_duration", "tx_global_pause_duration", "rx_prio3_pause")
    found = link_quality.pause_seconds(dict.fromkeys(names, 1_500_000))
    assert found == {("receive", "3"): 1.5, ("send", "global"): 1.5}
