"""Renders the real chart with the real Helm."""

import json
import subprocess
from pathlib import Path

import yaml

from dra_driver.demo import binaries

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/rdma-dra"
NAMESPACE = "kube-system"


class RenderError(Exception):
    pass


def render(values=None, *flags):
    command = [binaries.find("helm"), "template", "rdma-dra", CHART, f"--namespace={NAMESPACE}"]
    result = subprocess.run(
        [*command, *flags, "--values=-"],
        input=json.dumps(values or {}),
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RenderError(result.stderr)
    return [document for document in yaml.safe_load_all(result.stdout) if document]
