"""Which of the watched ConfigMap and its mounted file the agent follows."""

import json
from types import SimpleNamespace

from dra_driver.agent.monitor.config_file import ConfigFile
from tests.support.node import node_config


def text(group):
    return json.dumps(node_config({"name": group})).encode()


def test_the_file_counts_only_if_it_changes_while_the_watch_is_down(tmp_path):
    path = tmp_path / "config"
    path.write_bytes(text("a"))
    file = ConfigFile(path)
    for watched, mounted, expected in [
        ("ccc", "", "ccc"),
        ("ccc", "bb", "ccc"),  # The kubelet lags.
        ("", "", "ccc"),
        ("", "dddd", "dddd"),
        ("ccc", "", "ccc"),
    ]:
        file.watch = SimpleNamespace(data=text(watched) if watched else None)
        if mounted:
            path.write_bytes(text(mounted))
        file.reload()
        assert file.config.groups[0].name == expected
