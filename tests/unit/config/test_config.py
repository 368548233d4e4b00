"""NodeConfig, RdmaConfig and the shared plugin's config.json."""

import contextlib
import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.config import loader, native, parameters, shared_plugin
from dra_driver.config.document import ConfigError
from dra_driver.host.discovery import Host
from dra_driver.model import DRIVER, Network, Parameters, Route
from tests.support.node import node_config

HEAD = "apiVersion: rdma.dra.internal/v1alpha1\nkind: NodeConfig\n"
CLEAN = (
    HEAD
    + """groups:
  - name: rail0
    match: {vendorID: ["15b3"], deviceID: ["1017"], isVF: [false]}
    exclude: {rdmaDevice: [mlx5_8]}
    resourceName: nvidia.com/rdma0
    shares: 4
    minRateGbps: 2.5
    attributes: {rail: 0, fast: true, fabric: "7"}
    network: {type: macvlan, subnet: 10.78.0.0/24, routes: [10.79.0.0/16]}
"""
)


def parse(text):
    return loader.parse(text if isinstance(text, bytes) else text.encode(), "file")


def problems(text):
    with pytest.raises(ConfigError) as caught:
        parse(text)
    return caught.value.problems


def pool(**fields):
    return json.dumps({"configList": [{"resourceName": "a", "rdmaHcaMax": 10, **fields}]})


def test_the_clean_form_is_read_whole_and_fits_the_json_schema():
    (group,) = parse(CLEAN).groups
    assert group.match == {"vendorID": ("15b3",), "deviceID": ("1017",), "isVF": ("false",)}
    assert group.attributes == {"rail": 0, "fast": True, "fabric": "7"}
    assert (group.shares, group.min_rate_gbps, group.dra) == (4, 2.5, True)
    routes = (Route(destination="10.79.0.0/16"),)
    assert group.network == Network(type="macvlan", subnet="10.78.0.0/24", routes=routes)
    jsonschema.validate(yaml.safe_load(CLEAN), native.SCHEMA.json_schema())


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace('["15b3"]', "0x15B3")
        .replace('["1017"]', "1017")
        .replace("[mlx5_8]", "mlx5_8"),
        CLEAN.replace("[false]", "no").replace("[10.79.0.0/16]", "10.79.0.0/16"),
        CLEAN.replace("  - name", "    name"),
        CLEAN.replace("    shares: 4", "    <<: {shares: 4}"),
        "\ufeff" + json.dumps(yaml.safe_load(CLEAN), indent="\t").replace('"1017"', "1017"),
    ],
)
def test_sloppy_forms_mean_the_same(text):
    assert parse(text) == parse(CLEAN)


@pytest.mark.parametrize(
    ("written", "meant"), [("0010", "0010"), ("1e10", "1e10"), ("0xbe", "00be")]
)
def test_an_id_is_never_taken_for_a_number(written, meant):
    config = parse(HEAD + f"groups: [{{name: a, match: {{deviceID: {written}}}}}]")
    assert config.groups[0].match == {"deviceID": (meant,)}


def test_every_error_is_given_with_its_path():
    text = """
groups:
  - name: Rail
    match: {linklayer: Ethernet, linkLayer: infiniband, vendorID: mellanox, ifName: [], mtu: }
    shares: "4"
    attributes: {group: x}
  - name: b
    name: b
    dra: false
    shares: 2
    network: {type: move, subnet: 10.0.0.0/24, gateway: 10.0.1.1}
  - {name: b, resourceName: kubernetes.io/rdma, network: {type: macvaln, subnet: 10.0.0.1/24}}
"""
    found = dict(problem.split(": ", 1) for problem in problems(HEAD + text))
    expected = {
        "groups[0].name": "lower-case",
        "groups[0].match.linklayer": 'Did you mean "linkLayer"?',
        "groups[0].match.linkLayer": 'Did you mean "InfiniBand"?',
        "groups[0].match.vendorID": "four hex digits",
        "groups[0].match.ifName": "is empty",
        "groups[0].match.mtu": "found nothing",
        "groups[0].shares": "Remove the quotes",
        "groups[0].attributes.group": "driver's own",
        "groups[1].name": "given twice",
        "groups[1].dra": "Add a resourceName",
        "groups[1].network.type": "one pod",
        "groups[1].network.gateway": "outside the subnet",
        "groups[2].name": "groups[1] has that name",
        "groups[2].resourceName": "outside kubernetes.io",
        "groups[2].network.type": 'Did you mean "macvlan"?',
        "groups[2].network.subnet": "no host bits",
    }
    assert found.keys() == expected.keys()
    for path, message in expected.items():
        assert message in found[path]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "#" * 2**20, "larger than 1 MiB"),
        ("[" * 500_000, "nests more than"),
        ("a: " + "{a: " * 100_000, "nests more than"),
        ('{"groups": [' + "{}," * 40_000 + "{}]}", "more than 20000 values"),
        (HEAD + "groups:\n- name: a\n  match:\n", "groups[0].match: expected a mapping"),
        (BOMB, "expands to more than"),
        ("a: &a [*a]", "no finished anchor"),
        ("", "it is empty"),
        ("[]", "expected a mapping"),
        (b"\xff\x00", "not valid text"),
        ("a: b\n  c: d", "line 2"),
        ('{"configList": [1 2}', "not valid JSON"),
        (f"{CLEAN}---\n{CLEAN}", "2 YAML documents"),
        ("a:\n\tb: c", "Replace the tab"),
        ("a:\xa0b\nc: d", "no-break space"),
        ('// note\n{"a": 1,\n "b": 2}', "not valid JSON"),
        (HEAD + 'groups: [{name: a, match: {ifName: "ib0\\0"}}]', r'found "ib0\x00"'),
        (pool(devices=["ib0"], rdmaHcaMax="9"), "Remove the quotes"),
        ("kind: ConfigMap", "under its `data`"),
        ('{"configLists": []}', 'Did you mean "configList"?'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_gets_one_message(text, message):
    (problem,) = problems(text)
    assert message in problem


KEYS = st.sampled_from(
    [
        "groups",
        "name",
        "match",
        "exclude",
        "shares",
        "attributes",
        "network",
        "type",
        "subnet",
        "routes",
        "gateway",
        "rangeStart",
        "rangeEnd",
        "destination",
        "dra",
        "vendorID",
        "configList",
        "selectors",
        "devices",
        "resourceName",
        "rdmaHcaMax",
    ]
)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
TREES = st.recursive(
    LEAVES | st.sampled_from(["10.0.0.0/8", "::1", "10.0.0.1", "move"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=5),
)


@given(
    TREES,
    st.sampled_from(["groups", "configList"]),
    st.sampled_from(["network", "match", "selectors"]),
)
def test_no_tree_gets_past_the_checks_as_a_crash(tree, top, section):
    for entry in (tree, {"name": "a", section: tree}):
        with contextlib.suppress(ConfigError):
            config = parse(json.dumps(yaml.safe_load(HEAD) | {top: entry}))
            assert all(group.name for group in config.groups)


@given(st.binary() | st.text(alphabet="[]{}:,&*!<?-|> \n\t\"'a1").map(str.encode))
def test_no_bytes_make_a_config_by_accident_or_a_crash(data):
    assert problems(data)


def test_a_device_joins_the_first_group_that_matches_and_is_told_why_not(tree):
    tree.add_nic("mlx5_0", "0000:1a:00.0", netdev="rdma0", files={"ports/1/pkeys/1": "0x8001"})
    tree.add_nic("mlx5_1", "0000:1b:00.0", netdev="rdma1")
    tree.add_nic("mlx5_8", "0000:1c:00.0", netdev="rdma8")
    groups = """groups:
      - {name: tenant, match: {pkeys: 0x8001, rateGbps: [200, 400]}}
      - {name: rest, match: {ifName: "rdma*"}, exclude: {rdmaDevice: mlx5_8, isVF: false}}"""
    tenant, rest, excluded = scan_once(Host(tree.root), parse(HEAD + groups))
    assert (tenant.group.name, rest.group.name) == ("tenant", "rest")
    assert (
        excluded.unavailable_reason
        == "it matches no group (tenant: wanted pkeys 0x8001, found 0xffff; rest: excluded)"
    )


def entry(source, requests=(), **fields):
    body = {"apiVersion": parameters.API_VERSION, "kind": "RdmaConfig", **fields}
    return {
        "source": source,
        "requests": list(requests),
        "opaque": {"driver": DRIVER, "parameters": body},
    }


def test_a_claims_parameters_beat_its_classs_field_by_field():
    configs = [
        entry("FromClaim", ["a"], interfaceName="early"),
        entry("FromClaim", ["a"], interfaceName="net1"),
        entry("FromClass", interfaceName="class", ncclEnv=False),
        entry("FromClaim", ["b"], attachNetwork=False),
    ]
    assert parameters.resolve(configs, "a/sub") == Parameters(interface_name="net1", nccl_env=False)


@pytest.mark.parametrize(
    "fields",
    [{"interfaceName": "lo"}, {"interfaceName": "a/b"}, {"management": True}, {"ncclEnv": "no"}],
)
def test_a_claim_cannot_ask_for_more_than_it_may(fields):
    with pytest.raises(
        ConfigError, match=rf"config\[0\]\.opaque\.parameters\.{next(iter(fields))}"
    ):
        parameters.resolve([entry("FromClaim", **fields)], "a")


def test_shared_plugin_keys_match_in_any_case_and_unknown_ones_warn():
    text = '{"CONFIGLIST": [{"ResourceName": "a", "resourcePrefix": "", "rdmahcamax": 7, "selectors": {"Vendors": ["15b3"], "devices": ["1017"], "drivers": []}}]}'  # noqa: E501
    config = parse(text)
    assert (config.pools[0].resource_name, config.pools[0].units) == ("rdma/a", 7)
    assert config.pools[0].selectors == {"vendors": ("15b3",)}
    assert config.warnings == (
        'configList[0].selectors.devices: unknown key, ignored. Did you mean "deviceIDs"?',
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"configList": []}', "configList: is empty"),
        (pool(), "selects nothing"),
        (pool(devices=["ib0"], selectors={"vendors": ["15b3"]}), "both devices and selectors"),
        (pool(devices=["ib0"], rdmaHcaMax=-1), "configList[0].rdmaHcaMax"),
        (pool(devices=["ib0"], resourceName="a-b"), "configList[0].resourceName"),
        (pool(devices=["ib0"])[:-1] + ', "periodicUpdateInterval": -1}', "periodicUpdateInterval"),
    ],
)
def test_what_the_shared_plugin_refuses_is_refused(text, message):
    assert message in problems(text)[0]


def test_a_converted_config_selects_the_same_nics(tree):
    tree.add_nic("mlx5_0", "0000:1a:00.0", netdev="ib0")
    tree.add_nic("mlx5_1", "0000:1b:00.0", netdev="ib1", vendor="8086")
    tree.add_nic("mlx5_2", "0000:1c:00.0", netdev="eth0", link_layer="Ethernet")
    before = parse(
        pool(resourceName="HCA_a", selectors={"vendors": ["15b3"], "linkTypes": ["infiniband"]})
    )
    document, differences = shared_plugin.convert(before)
    after = parse(yaml.safe_dump(document))
    for config in (before, after):
        assert [state.offered for state in scan_once(Host(tree.root), config)] == [
            True,
            False,
            False,
        ]
    assert (after.groups[0].resource_name, after.groups[0].shares) == ("rdma/HCA_a", 10)
    assert any("Unit IDs change" in difference for difference in differences)


def test_a_long_scalar_with_many_aliases_is_refused():
    """The aliases are names, since each name is checked letter by letter."""
    names = f"[&x {'y' * 900_000}, {'*x,' * 19_000}]"
    config = node_config({"name": "a", "match": {"ifName": "NAMES"}})
    text = json.dumps(config).replace('"NAMES"', names)
    with pytest.raises(ConfigError, match="expands to more than"):
        loader.parse(text.encode(), "file")
