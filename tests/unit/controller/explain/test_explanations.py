"""The controller's reasoning, on slices that the agent's own code makes."""

import itertools
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.publish import slices
from dra_driver.agent.publish.slices import Features
from dra_driver.controller.cache import claims, nodes, selectors
from dra_driver.controller.cache.selectors import Scope
from dra_driver.controller.explain import explanations
from dra_driver.controller.explain.explanations import SHORTAGE, Explainer
from dra_driver.model import (
    ATTRIBUTES,
    DRIVER,
    WITHHELD_ANNOTATION,
    Condition,
    Conditions,
    Device,
    DeviceState,
    Group,
    Reason,
)

OURS = f'device.driver == "{DRIVER}"'
DOWN = Condition(Reason.LINK_DOWN, "link down")
METADATA = {"namespace": "default", "name": "claim", "uid": "1"}


def in_group(name):
    return f'device.attributes["{DRIVER}"].group == "{name}"'


def cel(expression):
    return [{"cel": {"expression": expression}}]


CLASSES = {
    name: claims.read_class({"metadata": METADATA, "spec": {"selectors": cel(expression)}})
    for name, expression in {
        "rdma": OURS,
        "rdma-ib": f"{OURS} && {in_group('ib')}",
        "rdma-roce": f"{OURS} && {in_group('roce')}",
        "either": f'{OURS} || device.driver == "other.io"',
    }.items()
}


def nics(*devices, shares=1, features=None):
    """Each device is a group's name and a fault."""
    states = {}
    for n, (group, fault) in enumerate(devices):
        device = Device(name=f"nic{n}", attributes={**ATTRIBUTES, "group": group})
        states[device.name] = DeviceState(
            device=device,
            group=Group(name=group, shares=shares),
            conditions=Conditions([fault] if fault else []),
        )
    published = [
        {
            "metadata": {"annotations": {WITHHELD_ANNOTATION: json.dumps(content.withheld)}},
            "spec": {"pool": {"name": "n1", "generation": 1}, "devices": content.devices},
        }
        for content in slices.contents(Snapshot(states=states), {}, features or Features())
    ]
    return nodes.nics_of(map(nodes.read_slice, published))


def ask(class_name, count=1, **more):
    return {"deviceClassName": class_name, "count": count, **more}


def explain(node, *requests, taken=(), reachable=True):
    """A request that is a list has alternatives."""
    listed = [{"firstAvailable" if isinstance(r, list) else "exactly": r} for r in requests]
    claim = claims.read_claim({"metadata": METADATA, "spec": {"devices": {"requests": listed}}})
    holder = claims.Claim(claim.ref, tuple(claims.Result("n1", unit) for unit in taken))
    known = {"n1": nodes.Node(reachable, {}, frozenset())}
    explainer = Explainer(classes=CLASSES, nodes=known, nics={"n1": node}, claims=[holder])
    return explainer.pending([claim])


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (OURS, Scope(True)),
        (f"device.driver=='{DRIVER}'\n  && {in_group('ib')}", Scope(True, "ib")),
        (f"{OURS} && (a || b)", Scope(True)),
        (f"{in_group('ib')} && {in_group('roce')}", Scope(True, "ib")),
        (f'device.attributes["{DRIVER}"].rateGbps >= 400', Scope(True)),
        (f"{OURS} && a || b", Scope()),
        (f"{OURS} && a ? b : c", Scope()),
        (f"!(a && {OURS} && b)", Scope()),
        (f"a == '&& {OURS} &&'", Scope()),
        (f"a // && {OURS}", Scope()),
        (f'device.driver != "{DRIVER}"', Scope()),
        (f"{OURS} && a.?b.orValue(true)", Scope(True)),
        (f"{OURS} && a[?'b'].hasValue()", Scope(True)),
        (f"{OURS} // a || b\n && {in_group('ib')}", Scope(True, "ib")),
        (f"{OURS} && " + in_group("\\x69b"), Scope(True)),
        (f"{OURS} && " + in_group("ib").replace('"ib"', "'''ib'''"), Scope(True)),
    ],
)
def test_a_selector_is_read_only_as_far_as_is_certain(expression, expected):
    assert selectors.scope(cel(expression)) == expected


def test_every_class_that_we_ship_is_known_as_ours():
    objects = yaml.safe_load_all((Path(__file__).parents[4] / "deploy/install.yaml").read_text())
    shipped = [each for each in objects if each and each["kind"] == "DeviceClass"]
    assert {c["metadata"]["name"]: selectors.scope(c["spec"]["selectors"]) for c in shipped} == {
        "rdma": Scope(True),
        "rdma-compute": Scope(True, selectors.COMPUTE_NICS),
        "rdma-ib": Scope(True, "ib"),
        "rdma-roce": Scope(True, "roce"),
        "rdma-other": Scope(True, "other"),
    }


@pytest.mark.parametrize(
    ("features", "taken"),
    [(Features(), ["nic0-s0", "nic0-s39"]), (Features(True, True), ["nic0", "nic0"])],
    ids=["replicas-in-two-slices", "consumable"],
)
def test_shares_count_alike_in_both_forms(features, taken):
    node = nics(("ib", None), ("ib", None), ("ib", DOWN), shares=40, features=features)
    assert explain(node, ask("rdma-ib", 78), taken=taken) is None
    message = explain(node, ask("rdma-ib", 79), taken=taken).message
    assert message.endswith("has 78 free, 2 held, 40 link down (counting shares)")


def test_what_might_be_allocated_is_never_called_short():
    node = nics(("ib", None), ("ib", DOWN), features=Features(taints=True))
    assert explain(node, ask("rdma-ib"), taken=["nic0"]).reason == SHORTAGE
    for request in (
        ask("rdma-ib", adminAccess=True),
        ask("rdma-ib", tolerations=[{"operator": "Exists"}]),
        ask("either"),
        [ask("rdma-ib"), ask("either")],
    ):
        assert explain(node, request, taken=["nic0"]) is None


def test_alternatives_are_short_only_if_all_are():
    node = nics(("ib", None), ("roce", None))
    assert explain(node, [ask("rdma-ib", 2), ask("rdma-roce")]) is None
    assert explain(node, [ask("rdma-ib", 2), ask("rdma-roce", 3)]).message == (
        "no alternative fits: needs 2 of rdma-ib; the best node, n1, has 1 free. "
        "Or it needs 3 of rdma-roce; the best node, n1, has 1 free"
    )


def test_a_silent_nodes_devices_are_not_free():
    assert (
        "0 free, 1 out of reach"
        in explain(nics(("ib", None)), ask("rdma"), reachable=False).message
    )


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["ib", "roce"]), st.sampled_from([None, DOWN])), max_size=5),
    st.lists(st.sampled_from(["rdma", "rdma-ib", "rdma-roce"]), min_size=1, max_size=4),
)
def test_a_shortage_is_reported_exactly_when_no_assignment_exists(devices, wanted):
    free = [group for group, fault in devices if not fault]
    possible = any(
        all(name in ("rdma", f"rdma-{group}") for name, group in zip(wanted, choice, strict=True))
        for choice in itertools.permutations(free, len(wanted))
    )
    assert (explain(nics(*devices), *map(ask, wanted)) is None) == possible


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("nvidia.com/ib", "nvidia.com/ib0"),
        ("nvidia.com/IB0", "nvidia.com/ib0"),
        ("nvidia.com/rdma", "nvidia.com/rdma0"),
        ("rdma/rdma0", "nvidia.com/rdma0"),
        ("nvidia.com/gpu", None),
        ("nvidia.com/mig-1g.5gb", None),
        ("nvidia.com/ib1", None),  # another plugin serves it
        ("nvidia.com/rail", None),  # it is close only to a name that no node has
    ],
)
def test_only_a_near_miss_gets_a_suggestion(name, suggestion):
    ours = {"nvidia.com/ib0", "nvidia.com/rdma0"}
    found = explanations.near_miss(
        name, ours=ours | {"nvidia.com/rail0"}, served=ours | {"nvidia.com/ib1"}
    )
    assert (found and found.message.split('"')[-2]) == suggestion


@pytest.mark.parametrize("note", ["{", "7", "[{}]", '[{"reason": "New"}]', "[" * 100_000], ids=len)
def test_a_damaged_annotation_hides_no_listed_device(note):
    item = {
        "metadata": {"name": "slice", "annotations": {WITHHELD_ANNOTATION: note}},
        "spec": {"pool": {"name": "n1", "generation": 1}, "devices": [{"name": "nic0"}]},
    }
    assert [nic.name for nic in nodes.read_slice(item).nics] == ["nic0"]
