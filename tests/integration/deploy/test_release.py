"""The files that a release publishes, and the check that ends the image's build."""

import os
import re
import subprocess
import sys

from dra_driver import __version__
from dra_driver.demo import binaries
from tests.support.chart import ROOT

REPOSITORY = "registry.example/acme/rdma-dra"


def run(script, *arguments, path=ROOT):
    command = [sys.executable, ROOT / "deploy" / script, *arguments]
    env = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_the_published_chart_and_manifest_name_the_published_image(tmp_path):
    result = run("package.py", f"v{__version__}", REPOSITORY, tmp_path)
    assert not result.returncode, result.stderr
    chart = tmp_path / f"rdma-dra-{__version__}.tgz"
    rendered = subprocess.check_output([binaries.find("helm"), "template", chart], text=True)
    for text in (rendered, (tmp_path / "install.yaml").read_text()):
        assert set(re.findall(r'image: "(.*)"', text)) == {f"{REPOSITORY}:{__version__}"}


def test_a_tag_that_is_not_the_version_is_refused(tmp_path):
    result = run("package.py", "v9.9.9", REPOSITORY, tmp_path)
    assert result.returncode and f"is {__version__}" in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_build_fails_if_a_function_imports_what_the_image_lacks(tmp_path):
    (package := tmp_path / "dra_driver").mkdir()
    (package / "__init__.py").touch()
    (package / "late.py").write_text("def use():\n    from json import loads\n")
    assert not run("check_imports.py", path=tmp_path).returncode
    (package / "late.py").write_text("def use():\n    from json import deleted\n")
    result = run("check_imports.py", path=tmp_path)
    assert result.returncode and "cannot import name 'deleted'" in result.stderr
