"""The words of an answer, and its cost. The real scheduler checks its verdicts elsewhere."""

import dataclasses
import time

import pytest

from dra_driver.agent.publish.slices import Features
from dra_driver.controller.cache import claims, devices, nodes
from dra_driver.controller.cache.placement import Placement
from dra_driver.controller.explain import answers, cel, turns
from dra_driver.controller.explain.answers import Answer
from dra_driver.controller.explain.view import View
from dra_driver.demo import objects
from dra_driver.model import DRIVER, PCIE_ROOT
from tests.support import scenarios
from tests.support.scenarios import GPUS, NIC

METADATA = {"namespace": "default", "name": "claim", "uid": "1"}
TEN = str(list(range(10)))


@pytest.fixture
def view():
    """Two nodes have 8 NICs under one PCIe root, and a GPU under another."""
    offers = [scenarios.offer(n, **{PCIE_ROOT: "pci0000:10"}) for n in range(8)]
    gpus = [scenarios.gpu(0, "pci0000:20")]
    names = ["n1", "n2"]
    ours = [item for name in names for item in scenarios.nic_slices(name, offers, Features())]
    classes = {"rdma": objects.device_class("rdma"), GPUS: objects.device_class(GPUS, GPUS)}
    return View(
        classes={k: claims.read_class(v | {"metadata": METADATA}) for k, v in classes.items()},
        nodes={name: nodes.Node(True, {"name": name}, frozenset()) for name in names},
        slices=list(map(nodes.read_slice, ours)),
        others=[devices.read_listing(scenarios.slice_of(name, GPUS, gpus)) for name in names],
        claims=[],
        taint_rules=[],
    )


def answer(view, spec, seconds=60, **labels):
    claim = claims.read_claim({"metadata": METADATA, "spec": spec})
    where = Placement(frozenset(labels.items()))
    return answers.answer(view, answers.question([claim], where), seconds)


def test_it_names_the_one_clause_that_excludes_and_the_values_found(view):
    spec = objects.devices("rdma", cel=f'{NIC}.linkLayer == "InfiniBand" && {NIC}.rateGbps >= 800')
    found = answer(view, spec)
    assert found.placeable is False
    assert found.message.startswith("`rateGbps >= 800` excludes all 16: they have 400 ")
    assert "excludes all 8:" in answer(view, spec, name="n2").message


def test_it_says_when_no_gpu_and_nic_share_the_attribute(view):
    spec = objects.devices("rdma")
    spec["devices"]["requests"].append({"name": "gpu", "exactly": {"deviceClassName": GPUS}})
    assert answer(view, spec).placeable
    spec["devices"]["constraints"] = [{"matchAttribute": PCIE_ROOT}]
    found = answer(view, spec)
    assert found.placeable is False
    assert found.message.startswith(
        f"no pair of free devices shares {PCIE_ROOT}: on n1, "
        'nic can have "pci0000:10", and gpu can have "pci0000:20"'
    )


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        (f"sets.contains([800], [{NIC}.rateGbps])", "a function that only the scheduler has"),
        ("".join(f"{TEN}.all({x}, " for x in "abcde") + "true" + ")" * 5, "too many steps"),
        ('cel.bind(s, "ab", ' + "cel.bind(s, s + s, " * 20 + 's == ""' + ")" * 21, "cost too much"),
        ('"aaaa"' + '.replace("a", "aaaa")' * 8 + ' == ""', "cost too much"),
    ],
    ids=["unknown", "loops", "doubling", "replacing"],
)
def test_what_it_cannot_or_will_not_evaluate_gets_a_doubt_and_the_count(view, expression, why):
    found = answer(view, objects.devices("rdma", cel=expression))
    assert found.placeable is None
    assert found.message.startswith("the cause is not certain") and why in found.message
    assert found.message.endswith("node n1 has 8 free, which is enough by count")


def test_one_false_clause_decides_beside_one_that_it_cannot_evaluate(view):
    unknown = f"sets.contains([400], [{NIC}.rateGbps])"
    found = answer(view, objects.devices("rdma", cel=f"{unknown} && {NIC}.rateGbps >= 800"))
    assert found.placeable is False
    assert found.message.startswith("`rateGbps >= 800` excludes all 16")
    for rest in (f"&& {NIC}.rateGbps == 400", f"|| {NIC}.rateGbps >= 800"):
        assert answer(view, objects.devices("rdma", cel=f"{unknown} {rest}")).placeable is None


@pytest.mark.parametrize(("attribute", "placeable"), [("rateGbps", True), ("ifName", None)])
def test_taking_all_devices_is_doubted_only_if_they_can_break_a_constraint(
    view, attribute, placeable
):
    spec = objects.devices("rdma")
    every = {"name": "all", "deviceClassName": "rdma", "allocationMode": "All"}
    one = {"name": "one", "deviceClassName": "rdma"}
    spec["devices"]["constraints"] = [{"matchAttribute": f"{DRIVER}/{attribute}"}]
    spec["devices"]["requests"] = [{"name": "nic", "firstAvailable": [every, one]}]
    assert answer(view, spec).placeable is placeable
    spec["devices"]["requests"] = [{"name": "nic", "firstAvailable": [one, every]}]
    assert answer(view, spec).placeable is True


@pytest.mark.parametrize(("full", "placeable"), [(0, None), (1, True)])
def test_a_full_shared_nic_is_doubted_only_where_kubernetes_1_34_looks(view, full, placeable):
    offers = [scenarios.offer(n, shares=2) for n in range(2)] + [scenarios.offer(2)]
    published = scenarios.nic_slices("n1", offers, Features(consumable_capacity=True))
    result = {"request": "nic", "driver": DRIVER, "pool": "n1", "device": f"nic{full}"}
    status = {"allocation": {"devices": {"results": [result | {"shareID": n} for n in "ab"]}}}
    holder = claims.read_claim({"metadata": METADATA, "status": status})
    view = dataclasses.replace(view, slices=[*map(nodes.read_slice, published)], claims=[holder])
    unshared = objects.devices("rdma", cel=f'{NIC}.ifName == "ib2"')
    assert answer(view, unshared).placeable is placeable


@pytest.mark.parametrize("only", ["", f'{NIC}.ifName == "ib0"'], ids=["counted", "selected"])
def test_a_claim_from_before_its_nic_was_shared_has_all_of_it(view, only):
    offers = [scenarios.offer(n, shares=4) for n in range(2 if only else 1)]
    published = scenarios.nic_slices("n1", offers, Features(consumable_capacity=True))
    result = {"request": "nic", "driver": DRIVER, "pool": "n1", "device": "nic0"}
    status = {"allocation": {"devices": {"results": [result]}}}
    holder = claims.read_claim({"metadata": METADATA, "status": status})
    view = dataclasses.replace(view, slices=[*map(nodes.read_slice, published)], claims=[holder])
    found = answer(view, objects.devices("rdma", cel=only))
    assert found.placeable is False
    assert "4 held" in found.message
    assert ("Selectors and taints aside, it needs" in found.message) == bool(only)


@pytest.mark.parametrize("by", ["selector", "constraint"])
def test_a_claim_for_a_replica_is_told_that_consumable_capacity_has_none(view, by):
    def with_slices(features):
        offers = [scenarios.offer(n, shares=2) for n in range(2)]
        published = scenarios.nic_slices("n1", offers, features)
        return dataclasses.replace(view, slices=[*map(nodes.read_slice, published)])

    spec = objects.devices("rdma", count=2, cel=f"{NIC}.replica == 0" if by == "selector" else "")
    if by == "constraint":
        spec["devices"]["constraints"] = [{"matchAttribute": f"{DRIVER}/replica"}]
    assert answer(with_slices(Features()), spec).placeable
    found = answer(with_slices(Features(consumable_capacity=True)), spec)
    assert found.placeable is False
    assert "no device has `replica`: leave it out" in found.message


def test_a_name_that_contains_device_is_read_like_any_other(view):
    found = answer(view, objects.devices("rdma", cel=f'{NIC}.deviceID != "x" && {NIC}.nope == 1'))
    assert found.placeable is False
    assert found.message.startswith("`nope == 1` excludes all 16: they have no nope")


def test_the_first_question_does_not_pay_for_starting_the_engine(view, monkeypatch):
    clock, start = [0], cel.cel.NewEnv

    def start_slowly(**options):
        clock[0] += 5
        return start(**options)

    monkeypatch.setattr(time, "thread_time", lambda: clock[0])
    monkeypatch.setattr(cel.cel, "NewEnv", start_slowly)
    cel.environment.cache_clear()
    cel.selector.cache_clear()
    assert answer(view, objects.devices("rdma"), seconds=1).placeable
    assert clock == [5]


def test_a_question_that_uses_up_its_budget_gets_the_count(view):
    found = answer(view, objects.devices("rdma", cel=f"{NIC}.rateGbps > 1"), seconds=-1)
    assert (found.placeable, found.costly) == (None, True)
    assert "8 free" in found.message


def test_a_selector_stays_plain_text(view):
    found = answer(view, objects.devices("rdma", cel=f'{NIC}.ifName ==\n"\x1b[2J{"x" * 900}"'))
    assert found.placeable is False
    assert found.message.isprintable() and len(found.message) < 500


def test_a_newcomer_is_answered_before_another_namespaces_backlog(monkeypatch):
    worked = []
    monkeypatch.setattr(time, "thread_time", lambda: float(len(worked)))

    def work(question):
        worked.append(question)
        return Answer(False)

    kept, asked = turns.Answers(), {"noisy": [f"costly-{n}" for n in range(20)]}
    kept.renew(asked, 1, work)
    kept.renew(asked | {"quiet": ["cheap"]}, 2, work)
    assert worked == ["costly-0", "cheap"]
    assert kept.behind


def test_only_a_few_of_a_claims_config_problems_are_kept():
    spec = objects.devices("rdma")
    wrong = {"opaque": {"driver": DRIVER, "parameters": {"x" * 5000: 1, "y": 2}}}
    spec["devices"]["config"] = [wrong] * 32
    problems = claims.read_claim({"metadata": METADATA, "spec": spec}).problems
    assert len(problems) == 8 and max(map(len, problems)) <= 1024


def test_from_1_36_two_shares_of_one_nic_are_in_doubt(view):
    items = scenarios.nic_slices("n1", [scenarios.offer(0, shares=4)], Features(False, True))
    view = dataclasses.replace(view, slices=list(map(nodes.read_slice, items)))
    spec = objects.devices("rdma", count=2)
    assert "gets a device twice" not in answer(view, spec).message
    view = dataclasses.replace(view, release=(1, 36))
    found = answer(view, spec)
    assert found.placeable is None and "gets a device twice" in found.message
    assert answer(view, objects.devices("rdma")).placeable


def test_a_taint_rule_with_no_selector_is_named_as_a_doubt(view):
    item = {"metadata": {"name": "all"}, "spec": {"taint": {"key": "a", "effect": "NoSchedule"}}}
    view = dataclasses.replace(view, taint_rules=[devices.read_taint_rule(item)])
    found = answer(view, objects.devices("rdma"))
    assert found.placeable is None and "DeviceTaintRule all has no" in found.message


def test_a_list_attribute_gives_no_certain_answer(view):
    gpu = scenarios.gpu(0, "")
    gpu["attributes"] |= {PCIE_ROOT: {"strings": ["pci0000:10"]}, "model": {"strings": ["h100"]}}
    others = [devices.read_listing(scenarios.slice_of("n1", GPUS, [gpu]))]
    view = dataclasses.replace(view, others=others)
    paired = objects.devices("rdma")
    paired["devices"]["requests"].append({"name": "gpu", "exactly": {"deviceClassName": GPUS}})
    paired["devices"]["constraints"] = [{"matchAttribute": PCIE_ROOT}]
    selected = objects.devices(GPUS, cel=f'device.attributes["{GPUS}"].model[0] == "h100"')
    for spec in (paired, selected):
        found = answer(view, spec)
        assert found.placeable is None and "list attribute" in found.message
