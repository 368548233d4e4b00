"""What the report may quote of others' messages."""

import pytest

from dra_driver.selftest.report import Redactor

NODES = ("gpu-17.corp.example", "10-4-0-9")


@pytest.mark.parametrize(
    ("text", "secret", "kept"),
    [
        ("node gpu-17.corp.example has stopped reporting", "gpu-17", "node node A has stopped"),
        ("the agent on 10-4-0-9: no answer", "10-4", "on node B: no answer"),
        ('pull "registry.acme.io:5000/ml/rdma-dra:1": denied', "acme", "denied"),
        ("lookup registry.acme.io: no such host", "acme", "no such host"),
        ("pulling harbor:5000/acme/rdma-dra failed", "harbor", "failed"),
        ('Get "https://acme-api:6443/api": EOF', "acme", "EOF"),
        ("dial tcp 10.4.0.9:10250: i/o timeout", "10.4.0.9", "i/o timeout"),
        ("dial tcp [fd12:3456::9]:10250: refused", "3456", "refused"),
        ("GUID a088:c203:0012:3456 is doubled", "c203", "is doubled"),
        ("GUID 0xa088c20300123456 is doubled", "c203", "is doubled"),
        ("MAC a0:88:c2:12:34:56 also has it", "88:c2", "also has it"),
        ("1 node(s) had untolerated taint {team: acme}", "acme", "untolerated taint"),
        ("it is held by pod acme/trainer-0", "acme", "held by pod"),
        ("cordoned by jo@acme.com", "acme", "cordoned by"),
        ("cabled to spine-acme-3, port 4", "acme", "port 4"),
        ("acme_nic0 (mlx5_0) is down", "acme", "(mlx5_0) is down"),
        ("2 Insufficient nvidia.com/rdma0, 1 Insufficient acme.com/ib", "acme", "nvidia.com/rdma0"),
        ("rdma.dra.internal: /dev/infiniband/uverbs0 is\x1b[2J gone", "\x1b", "/dev/infiniband/uv"),
    ],
)
def test_names_and_addresses_go_and_the_cause_stays(text, secret, kept):
    redact = Redactor(NODES)
    redact.hide("spine-acme-3")
    redact.hide_devices("acme_nic0", "mlx5_0")
    assert secret not in redact(text)
    assert kept in redact(text)
