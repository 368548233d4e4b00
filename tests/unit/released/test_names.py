"""Every import path, function, class and argument of a release still works.

Each .txt file lists one release: a module on a line, and below it each public name, indented, with
its parameters. `=` marks one with a default, and those after `*` are keyword-only.
"""

import importlib
import inspect
import operator
import subprocess
import sys
from pathlib import Path

import pytest

from dra_driver import released


def released_modules():
    modules = {}
    for listing in Path(__file__).parent.glob("*.txt"):
        for line in listing.read_text().splitlines():
            if not line.startswith(" "):
                names = modules.setdefault(line, [])
            else:
                names.append(line.strip())
    return modules


MODULES = released_modules()


def check_calls(function, parameters):
    """Binds the old parameters by name, by position, and with the defaults left out."""
    signature = inspect.signature(function)
    names = [each.rstrip("=") for each in parameters if each != "*"]
    positional = names[: parameters.index("*")] if "*" in parameters else names
    signature.bind(**dict.fromkeys(names))
    signature.bind(**{each: None for each in parameters if each in names})
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(*positional, **dict.fromkeys(names[len(positional) :]))


@pytest.mark.parametrize("path", MODULES)
def test_a_released_module_has_all_of_its_names(path):
    module = importlib.import_module(path)
    assert sys.modules[path] is module
    for entry in MODULES[path]:
        name, called, parameters = entry.partition("(")
        found = operator.attrgetter(name)(module)
        if called:
            check_calls(found, list(filter(None, parameters.rstrip(")").split(","))))


def test_the_table_lists_only_what_was_released():
    for old in released.MOVED:
        module, _, name = old.partition(":")
        names = {entry.partition("(")[0] for entry in MODULES[f"dra_driver.{module}"]}
        assert not name or name in names


def test_an_old_path_gives_the_same_objects_in_a_fresh_process():
    program = """
from dra_driver.node.ledger import Ledger
from dra_driver.node import units, dra
import dra_driver.host.prober
from dra_driver.node.ledger import store
from dra_driver.node.device_plugin import allocate
from dra_driver.node.dra import service
from dra_driver.host import blocking_reads
assert units is allocate and dra_driver.host.prober is blocking_reads
assert Ledger is store.Ledger and dra.Endpoint is service.Endpoint
assert units.__name__ == units.__spec__.name == "dra_driver.node.device_plugin.allocate"
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_path_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError):
        importlib.import_module("dra_driver.node.no_such")
    with pytest.raises(ImportError):
        from dra_driver.node.ledger import no_such  # noqa: F401


def test_the_adapters_begin_their_work_as_the_released_classes_did(tmp_path, tree):
    from dra_driver.node.config_file import ConfigFile
    from dra_driver.node.turn import Turn

    from dra_driver.host.discovery import Host
    from dra_driver.node.inventory import Inventory
    from dra_driver.node.ledger import Ledger

    tree.add_nic("mlx5_0", "0000:1a:00.0")
    inventory = Inventory(Host(tree.root), ConfigFile(None), Ledger(tmp_path))
    assert list(inventory.snapshot.offers) == ["pci-0000-1a-00-0"]
    first, second = Turn(tmp_path), Turn(tmp_path)
    assert (first.ours, second.ours) == (True, False)
