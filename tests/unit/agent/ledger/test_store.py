"""The ledger's files."""

import dataclasses
import errno
import json
import os
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.agent.ledger import format as grant_format
from dra_driver.agent.ledger.store import LedgerStore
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
from dra_driver.runtime.clock import Clock


def open_ledger(directory):
    return LedgerStore(directory, Clock())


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
    ledger = open_ledger(tmp_path)
    assert not ledger.damaged()
    assert ledger.get("claim-u1") == grant()
    (holder,) = ledger.holders("pci-0000-3b-00-0")
    assert holder.grant.holder == "pod ns/trainer through nvidia.com/rdma0"


def test_the_file_and_its_directory_are_synced_before_put_returns(tmp_path, monkeypatch):
    ledger, steps = open_ledger(tmp_path), []
    for name in ("fdatasync", "rename", "fsync"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda *a, name=name, real=real: (steps.append(name), real(*a))
        )
    ledger.put(grant())
    assert steps == ["fdatasync", "rename", "fsync"]


def test_a_failed_write_leaves_the_old_grant(tmp_path, monkeypatch):
    ledger = open_ledger(tmp_path)
    ledger.put(grant())

    def fail(descriptor):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(Error, match="Input/output error"):
        ledger.put(grant(name="other"))
    assert ledger.grants() == open_ledger(tmp_path).grants() == [grant()]


def test_a_second_ledger_sees_the_firsts_changes(tmp_path):
    first, second = open_ledger(tmp_path), open_ledger(tmp_path)
    first.put(grant())
    with second.transaction():
        assert second.holders("nic")
    second.remove("claim-u1")
    first.refresh()
    assert not first.holders("nic")


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b'{"version": 2}', grant_format.encode(grant("u2"))]
)
def test_a_damaged_grant_outlasts_restarts_and_every_damaged_file_is_kept(tmp_path, damage):
    for _ in range(2):
        open_ledger(tmp_path).put(grant())
        (tmp_path / "grants/claim-u1.json").write_bytes(damage)
        for _ in range(2):
            assert "claim-u1" in open_ledger(tmp_path).damaged()
    ledger = open_ledger(tmp_path)
    ledger.remove("claim-u1")
    assert not ledger.damaged()
    assert [path.read_bytes() for path in (tmp_path / "damaged").iterdir()] == [damage] * 2


def test_a_damaged_grant_stays_restricted_when_another_agent_writes(tmp_path):
    other = open_ledger(tmp_path)
    (tmp_path / "grants/claim-u9.json").write_text("{")
    ledger = open_ledger(tmp_path)
    ledger.restrict("claim-u9", frozenset())
    other.put(grant())
    ledger.refresh()
    assert ledger.damaged()["claim-u9"].devices == frozenset()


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

    ledger = open_ledger(tmp_path)
    old = ledger.get("claim-u1")
    addressed = dataclasses.replace(old.holdings[0], address="10.0.0.2/8")
    ledger.put(dataclasses.replace(old, holdings=(addressed,)))

    granted["address"] = "10.0.0.2/8"
    assert json.loads(path.read_text())["grant"] == body


@pytest.mark.parametrize("limits", [None, {"handles": 16, "objects": 4096}])
def test_a_grant_with_the_limits_of_0_1_0_opens(limits):
    body = json.loads(grant_format.encode(grant()))["grant"]
    body["holdings"][0]["limits"] = limits
    checksum = zlib.crc32(json.dumps(body, separators=(",", ":")).encode())
    stored = json.dumps({"version": 1, "crc32": checksum, "grant": body}).encode()
    assert grant_format.decode(stored).holdings[0].device == grant().holdings[0].device


def test_a_grant_whose_read_fails_once_is_read_again_and_is_safe_meanwhile(tmp_path, monkeypatch):
    granted = GrantedDevice(unit="nic", device=Device(name="nic", attributes=ATTRIBUTES))
    open_ledger(tmp_path).put(grant := Grant(claim=Ref(uid="u"), holdings=(granted,)))

    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail)
        ledger = open_ledger(tmp_path)
        assert ledger.damaged()[grant.id].devices is None
        with pytest.raises(Exception, match="cannot be read just now"):
            ledger.remove(grant.id)
    ledger.refresh()
    assert (ledger.grants(), ledger.damaged()) == ([grant], {})
