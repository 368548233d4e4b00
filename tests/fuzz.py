"""Fuzzes one parser with atheris: `python -m tests.fuzz ttrpc|grant|config SECONDS`.

A target may raise only its own refusal. What a run finds belongs in tests/unit/test_fuzzed.py.
"""

import contextlib
import json
import sys
import tempfile
import zlib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def ttrpc(data):
    from dra_driver.agent.plugins.nri import ttrpc

    decoder, cut = ttrpc.Decoder(), len(data) // 3
    with contextlib.suppress(ttrpc.ProtocolError):
        for message in decoder.feed(data[:cut]) + decoder.feed(data[cut:]):
            message.request() if message.kind == ttrpc.Kind.REQUEST else message.response()


def with_checksum(data):
    try:
        body = json.dumps(json.loads(data), separators=(",", ":"))
    except (ValueError, RecursionError):
        body = data.decode("latin-1")
    return f'{{"version":1,"crc32":{zlib.crc32(body.encode())},"grant":{body}}}'.encode()


def grant(data):
    """The input is the grant alone and gets a true checksum, or nearly all would stop at that."""
    from dra_driver.agent.ledger import format as grant_format

    try:
        found = grant_format.decode(with_checksum(data))
    except ValueError:
        return
    assert grant_format.decode(grant_format.encode(found)) == found
    assert found.id and found.holder
    for granted in found.holdings:
        assert granted.device.label and granted.device.nodes(management=True) is not None
        assert {granted.device.name: granted.unit + granted.address}


def config(data):
    from dra_driver.config import loader, shared_plugin
    from dra_driver.config.document import ConfigError

    with contextlib.suppress(ConfigError):
        found = loader.parse(data, "fuzz")
        if found.pools:
            converted = json.dumps(shared_plugin.convert(found)[0]).encode()
            try:
                loader.parse(converted, "converted")
            except ConfigError as error:
                raise AssertionError(error) from None


def seeds(target):
    from dra_driver.agent.plugins.nri import ttrpc

    if target == "ttrpc":
        return [ttrpc.Message(1, 1, kind, b"\n\x01a\x12\x01b").encode() for kind in (1, 2)]
    if target == "grant":
        files = ROOT.glob("tests/unit/agent/ledger/ledger_v1/*")
        return [json.dumps(json.loads(path.read_text())["grant"]).encode() for path in files]
    example = (ROOT / "docs/config.md").read_text().split("```yaml")[1].split("```")[0]
    pool = {
        "resourceName": "a",
        "rdmaHcaMax": 9,
        "selectors": {"ifNames": ["i"], "vendors": ["15b3"]},
    }
    plugin = json.dumps({"configList": [pool]})
    wrapped = json.dumps({"kind": "ConfigMap", "data": {"c": plugin}})
    return [text.encode() for text in (example, plugin, wrapped, "a: &x {b: 1}\nc: {<<: *x}")]


if __name__ == "__main__":
    import atheris

    name, seconds = sys.argv[1:]
    with atheris.instrument_imports(include=["dra_driver"]):
        globals()[name](b"")
    corpus = Path(tempfile.mkdtemp(prefix="fuzz-"))
    for number, seed in enumerate(seeds(name)):
        (corpus / str(number)).write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-timeout=5", f"-artifact_prefix={corpus}/"]
    atheris.Setup([name, str(corpus), *flags], globals()[name])
    atheris.Fuzz()
