"""Writes every generated file. With --check, fails if one is out of date."""

import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from dra_driver.config import native, parameters
from dra_driver.demo import binaries, objects, samples

ROOT = Path(__file__).resolve().parent.parent
CHART = ROOT / "deploy/helm/rdma-dra"


def stubs() -> Iterator[tuple[Path, str]]:
    protos = [f"dra_driver/rpc/{path.name}" for path in sorted(ROOT.glob("api/*.proto"))]
    with tempfile.TemporaryDirectory() as out:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-Idra_driver/rpc={ROOT / 'api'}"]
        subprocess.run([*protoc, f"--python_out={out}", f"--pyi_out={out}", *protos], check=True)
        for path in Path(out).rglob("*_pb2.py*"):
            yield ROOT / path.relative_to(out), path.read_text()


def schemas() -> Iterator[tuple[Path, str]]:
    for name, schema in (("node-config", native.SCHEMA), ("rdma-config", parameters.SCHEMA)):
        document = {"$schema": "http://json-schema.org/draft-07/schema#", **schema.json_schema()}
        yield ROOT / f"api/{name}.schema.json", json.dumps(document, indent=2) + "\n"
    yield CHART / "values.schema.json", _with_config(CHART / "values.schema.json")


def _with_config(path: Path) -> str:
    """The chart's schema is edited by hand, but for `config` and `simulate`."""
    schema, config = json.loads(path.read_text()), native.SCHEMA.json_schema()
    schema["properties"]["config"] = config | {"required": ["groups"]}
    schema["properties"]["simulate"] = {"enum": [False, True, *samples.SAMPLES]}
    return json.dumps(schema, indent=2) + "\n"


def definition() -> Iterator[tuple[Path, str]]:
    schema = json.loads((ROOT / "api/rdma-node.schema.json").read_text())
    status = schema["properties"]["status"]["properties"]
    probes = schema["properties"]["spec"]["properties"]["probes"]["properties"]
    nic = status["nics"]["additionalProperties"]["properties"]
    # A CRD has no $ref, so a part that is used twice is copied.
    for parent, key, model in (
        (probes, "bandwidthFaults", probes["verdicts"]),
        (nic["bandwidth"]["properties"], "fault", probes["verdicts"]["additionalProperties"]),
        (status, "podNics", status["nics"]),
    ):
        parent[key] = copy.deepcopy(model) | parent[key]
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    document = head | objects.rdma_node_definition()
    document["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": schema}
    header = "# Made from api/rdma-node.schema.json by `make generate`. Do not edit.\n"
    yield CHART / "templates/rdmanode-crd.yaml", header + yaml.safe_dump(document, sort_keys=False)


def manifest() -> Iterator[tuple[Path, str]]:
    helm = [str(binaries.find("helm")), "template", "rdma-dra", str(CHART)]
    flags = ["--namespace=kube-system", f"--kube-version={binaries.KUBERNETES_VERSION}"]
    rendered = subprocess.check_output([*helm, *flags], text=True)
    header = "# Rendered from deploy/helm/rdma-dra by `make generate`. Do not edit.\n"
    yield ROOT / "deploy/install.yaml", header + rendered


def main() -> int:
    stale = []
    for generator in (stubs, schemas, definition, manifest):
        for path, text in generator():
            if path.exists() and path.read_text() == text:
                continue
            if "--check" in sys.argv:
                stale.append(path)
            else:
                path.write_text(text)
    for path in stale:
        print(f"{path.relative_to(ROOT)} is out of date: run `make generate`", file=sys.stderr)
    return 1 if stale else 0


if __name__ == "__main__":
    sys.exit(main())
