"""The state files: their released formats, and two processes that write one."""

import errno
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from dra_driver.agent.state_files import Cordons, Labels, StateFiles
from dra_driver.model import Error
from dra_driver.runtime import files

RELEASED = Path(__file__).with_name("state_files_v1")


def without_later_keys(written, stored):
    if not isinstance(written, dict):
        return written
    return {key: without_later_keys(written[key], stored[key]) for key in written if key in stored}


def test_files_of_format_1_open_whole_and_are_written_alike(tmp_path):
    """Never regenerate these: version 0.1.0 wrote them."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    opened = StateFiles(tmp_path)
    for file in (opened.nics, opened.cordons, opened.labels, opened.fabric):
        stored = json.loads(file.path.read_bytes())
        assert without_later_keys(json.loads(file.encode(file.value)), stored) == stored
    assert opened.fabric_cache("boot-1").faults["pci-0000-1a-00-0"].withhold
    assert not opened.fabric_cache("a later boot").faults


@pytest.mark.parametrize("damage", ["", "[]", '{"version": 2}', '{"version": 1, "cordons": 5}'])
def test_a_damaged_file_is_logged_and_written_again(tmp_path, caplog, damage):
    (tmp_path / "cordons.json").write_text(damage)
    file = StateFiles(tmp_path).cordons
    assert file.value is None
    assert "cannot read" in caplog.text
    file.set(Cordons({"nic": "why"}))
    file.sync()
    assert StateFiles(tmp_path).cordons.value == Cordons({"nic": "why"})


def test_what_another_process_wrote_first_is_not_overwritten(tmp_path):
    ours, theirs = StateFiles(tmp_path).labels, StateFiles(tmp_path).labels
    ours.set(stale := Labels({"a": "ours"}))
    theirs.set(Labels({"a": "theirs"}))
    theirs.sync()
    ours.sync()
    ours.set(Labels({"a": "from the stale one"}), replacing=stale)
    ours.sync()
    assert ours.value == StateFiles(tmp_path).labels.value == Labels({"a": "theirs"})


def test_a_value_that_could_not_be_written_is_kept_and_written_later(tmp_path, monkeypatch):
    file = StateFiles(tmp_path).cordons
    file.set(Cordons({"nic": "why"}))
    (tmp_path / "cordons.json.0a0a0a0a.tmp").touch()  # A killed agent left it.
    with monkeypatch.context() as patch, pytest.raises(Error, match="No space"):
        patch.setattr(files, "replace", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        file.sync()
    file.sync()
    assert StateFiles(tmp_path).cordons.value == Cordons({"nic": "why"})
    assert [path.name for path in tmp_path.iterdir()] == ["cordons.json"]
