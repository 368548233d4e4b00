"""Packages a release's chart and plain manifest, so that both name the published image.

    python deploy/package.py TAG IMAGE_REPOSITORY DIRECTORY

It refuses a tag that is not the version of both the package and the chart.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from dra_driver import __version__
from dra_driver.demo import binaries

DEPLOY = Path(__file__).resolve().parent
CHART = DEPLOY / "helm/rdma-dra"


def main(tag: str, repository: str, directory: str) -> None:
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    for place, version in (
        ("dra_driver.__version__", __version__),
        ("the chart's version", chart["version"]),
        ("the chart's appVersion", chart["appVersion"]),
    ):
        if tag != f"v{version}":
            sys.exit(f"the tag is {tag}, but {place} is {version}: correct one, and tag again")
    with tempfile.TemporaryDirectory() as scratch:
        values = shutil.copytree(CHART, Path(scratch, CHART.name)) / "values.yaml"
        # The comment above the repository tells how to build an image, so it goes too.
        setting = r"(?:  #.*\n)*  repository: rdma-dra\n"
        values.write_text(_replace(setting, f"  repository: {repository}\n", values))
        helm = binaries.find("helm")
        subprocess.run([helm, "package", values.parent, "--destination", directory], check=True)
    manifest = _replace('image: "rdma-dra:', f'image: "{repository}:', DEPLOY / "install.yaml")
    Path(directory, "install.yaml").write_text(manifest)


def _replace(pattern: str, text: str, file: Path) -> str:
    changed, count = re.subn(pattern, text, file.read_text())
    if not count:
        sys.exit(f"{file.name} does not name the image rdma-dra: update {Path(__file__).name}")
    return changed


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
