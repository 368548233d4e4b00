"""The ledger's files."""

import dataclasses
import json
import os
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.agent.ledger import format as grant_format
from dra_driver.agent.ledger.store import Ledger
from dra_driver.model import (
    ATTRIBUTES,
    Device,
    DeviceNode,
    Error,
    Grant,
    GrantedDevice,
    Network,
    Ref,
    Route,
)

RELEASED = Path(__file__).with_name("ledger_v1")


def grant(uid="u1", name="nic", firmware=""):
    device = Device(
        name=name,
        attributes={**ATTRIBUTES, "rdmaDevice": "mlx5_0", "firmware": firmware},
        uverbs=DeviceNode("/dev/infiniband/uverbs0", 231, 192),
    )
    network = Network(type="macvlan", routes=(Route(destination="10.0.0.0/8"),))
    granted = GrantedDevice(unit=name, device=device, request="nic", network=network)
    return Grant(claim=Ref(uid=uid, namespace="ns", name="c"), holdings=(granted,), granted_at=1.5)


@given(st.text())
def test_a_grant_survives_its_file(text):
    assert grant_format.decode(grant_format.encode(grant(firmware=text))) == grant(firmware=text)


@given(st.data())
def test_a_changed_byte_never_reads_as_another_grant(data):
    encoded = bytearray(grant_format.encode(grant()))
    encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.integers(0, 255))
    try:
        decoded = grant_format.decode(bytes(encoded))
    except ValueError:
        return
    assert decoded == grant()


def test_files_of_format_1_open_whole(tmp_path):
    """Never regenerate these: they stand for what released agents have left on nodes."""
    (tmp_path / "grants").mkdir()
    for path in RELEASED.iterdir():
        (tmp_path / "grants" / path.name).write_bytes(path.read_bytes())
    ledger = Ledger(tmp_path)
    assert not ledger.doubts()
    assert ledger.get("claim-u1") == grant()
    (holder,) = ledger.holders("pci-0000-3b-00-0")
    assert holder.grant.holder == "pod ns/trainer through nvidia.com/rdma0"


def test_the_file_and_its_directory_are_synced_before_put_returns(tmp_path, monkeypatch):
    ledger, steps = Ledger(tmp_path), []
    for name in ("fdatasync", "rename", "fsync"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda *a, name=name, real=real: (steps.append(name), real(*a))
        )
    ledger.put(grant())
    assert steps == ["fdatasync", "rename", "fsync"]


def test_a_failed_write_leaves_the_old_grant(tmp_path, monkeypatch):
    ledger = Ledger(tmp_path)
    ledger.put(grant())

    def fail(descriptor):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(Error, match="Input/output error"):
        ledger.put(grant(name="other"))
    assert ledger.grants() == Ledger(tmp_path).grants() == [grant()]


def test_a_second_ledger_sees_the_firsts_changes(tmp_path):
    first, second = Ledger(tmp_path), Ledger(tmp_path)
    first.put(grant())
    with second.transaction():
        assert second.holders("nic")
    second.remove("claim-u1")
    first.refresh()
    assert not first.holders("nic")


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b'{"version": 2}', grant_format.encode(grant("u2"))]
)
def test_a_doubt_outlasts_restarts_and_every_damaged_file_is_kept(tmp_path, damage):
    for _ in range(2):
        Ledger(tmp_path).put(grant())
        (tmp_path / "grants/claim-u1.json").write_bytes(damage)
        for _ in range(2):
            assert "claim-u1" in Ledger(tmp_path).doubt("any-device")
    ledger = Ledger(tmp_path)
    ledger.remove("claim-u1")
    assert not ledger.doubt("nic")
    assert [path.read_bytes() for path in (tmp_path / "damaged").iterdir()] == [damage] * 2


def test_a_narrowed_doubt_stays_narrow_when_another_agent_writes(tmp_path):
    other = Ledger(tmp_path)
    (tmp_path / "grants/claim-u9.json").write_text("{")
    ledger = Ledger(tmp_path)
    ledger.narrow("claim-u9", frozenset())
    other.put(grant())
    ledger.refresh()
    assert not ledger.doubt("nic")


def test_a_rewrite_keeps_the_fields_of_a_later_release(tmp_path):
    body = json.loads(grant_format.encode(grant()))["grant"]
    granted = body["holdings"][0]
    body["lease"] = {"until": 5}
    granted["quota"] = [1, "two"]
    granted["device"]["uverbs"]["inode"] = 7
    granted["network"]["routes"][0]["weight"] = None
    checksum = zlib.crc32(json.dumps(body, separators=(",", ":")).encode())
    path = tmp_path / "grants/claim-u1.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"version": 1, "crc32": checksum, "grant": body}))

    ledger = Ledger(tmp_path)
    old = ledger.get("claim-u1")
    addressed = dataclasses.replace(old.holdings[0], address="10.0.0.2/8")
    ledger.put(dataclasses.replace(old, holdings=(addressed,)))

    granted["address"] = "10.0.0.2/8"
    assert json.loads(path.read_text())["grant"] == body
