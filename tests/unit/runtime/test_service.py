"""Logs and credentials."""

import json
import logging
import sys

import pytest

from dra_driver.kube import credentials
from dra_driver.model import UsageError
from dra_driver.runtime import logs


@pytest.fixture
def log():
    handlers = logging.root.handlers[:]
    yield logging.getLogger("dra_driver.test")
    logging.root.handlers[:] = handlers


def test_a_lasting_problem_is_logged_once_as_json(log, capsys):
    logs.configure("info", "json")
    condition = logs.LastError(log, "back")
    for _ in range(3):
        condition.set("down")
    condition.clear()
    condition.clear()
    assert [json.loads(line)["message"] for line in capsys.readouterr().err.splitlines()] == [
        "down",
        "back",
    ]


def test_text_from_outside_cannot_forge_a_log_line(log, capsys):
    logs.configure("info", "text")
    log.info("claim %s", "a\nERROR \x1b[2J")
    assert capsys.readouterr().err.endswith("test: claim a ERROR [2J\n")


def kubeconfig(path, user):
    document = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u", "namespace": "team"}}],
        "clusters": [{"name": "k", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "u", "user": user}],
    }
    path.write_text(json.dumps(document))
    return str(path)


def test_an_exec_plugin_gives_the_token(tmp_path):
    version = "client.authentication.k8s.io/v1"
    reply = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": "t"}})
    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", f"print({reply!r})"]}
    loaded = credentials.load(kubeconfig(tmp_path / "config", {"exec": plugin}))
    assert (loaded.authorization(False), loaded.namespace) == ("Bearer t", "team")


def test_the_flag_beats_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kubeconfig(tmp_path / "variable", {"token": "variable"}))
    assert credentials.load().authorization(False) == "Bearer variable"
    assert (
        credentials.load(kubeconfig(tmp_path / "flag", {"token": "flag"})).authorization(False)
        == "Bearer flag"
    )


@pytest.mark.parametrize("server", ["", "https://127.0.0.1:64x3", "htps://127.0.0.1"])
def test_a_bad_server_is_a_usage_error(tmp_path, server):
    path = tmp_path / "config"
    kubeconfig(path, {"token": "t"})
    path.write_text(path.read_text().replace("https://127.0.0.1:1", server))
    with pytest.raises(UsageError, match="cannot use the kubeconfig"):
        credentials.load(str(path))
