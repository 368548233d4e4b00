"""Atomic writes."""

import os

from dra_driver.runtime import files


def test_two_writers_of_one_file_do_not_share_a_staged_name(tmp_path, monkeypatch):
    path = tmp_path / "state.json"
    monkeypatch.setattr(
        os, "fdatasync", lambda _: files.replace(str(path), b"the other's", durable=False)
    )
    files.replace(str(path), b"ours", durable=True)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"ours"]
