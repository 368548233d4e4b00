"""The chart and the examples, against the real API server and scheduler."""

import re
import shutil

import pytest
import yaml

from dra_driver.config import loader, native
from dra_driver.demo import hosts, objects
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIMS, DEVICE_CLASSES, NODES, PODS, SLICES, ApiError
from dra_driver.model import DRIVER, NUMA_NODE, PCIE_ROOT, device_of
from tests.support import chart
from tests.support.node import node_config
from tests.support.waiting import eventually

EXAMPLES = sorted((chart.ROOT / "deploy/examples").glob("*.yaml"))
GPU_DRIVER = "gpu.nvidia.com"


def one(documents, kind):
    (document,) = (each for each in documents if each["kind"] == kind)
    return document


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"mode": "dra", "deviceClasses": {"extendedResourceNames": True}},
        {"mode": "device-plugin", "deviceClasses": {"extendedResourceNames": True}},
        {"mode": "device-plugin", "existingConfigMap": {"name": "rdma-devices"}},
        {
            "simulate": True,
            "node": {"extraArgs": ["--use-cdi"], "updateStrategy": {"type": "OnDelete"}},
        },
    ],
    ids=str,
)
def test_the_api_server_accepts_the_chart(alpha_cluster, values):
    assert "daemonset.apps/rdma-dra-node" in alpha_cluster.apply(
        chart.render(values), "--dry-run=server"
    )


def test_the_charts_default_groups_are_the_agents():
    text = one(chart.render(), "ConfigMap")["data"]["config.yaml"]
    assert loader.parse(text.encode(), "the chart") == native.DEFAULT


def test_the_kubelet_directory_moves_but_for_the_device_plugin_socket():
    rendered = yaml.safe_dump(one(chart.render({"kubeletDir": "/data/kubelet/"}), "DaemonSet"))
    assert re.findall(r"/var/lib/kubelet\S*", rendered) == ["/var/lib/kubelet/device-plugins"]
    assert "mountPath: /data/kubelet/plugins/rdma.dra.internal" in rendered


@pytest.mark.parametrize(
    ("probes", "mode"), [({"mode": False}, "off"), ({"mode": "off"}, "off"), ({}, "enforce")]
)
def test_a_bare_off_and_no_value_give_a_probe_mode(probes, mode):
    pod = one(chart.render({"probes": probes}), "DaemonSet")["spec"]["template"]["spec"]
    assert {"name": "RDMA_DRA_PROBES", "value": mode} in pod["containers"][0]["env"]


@pytest.mark.parametrize(("probes", "value"), [({}, "true"), ({"switchQueries": False}, "false")])
def test_switch_queries_can_be_turned_off(probes, value):
    pod = one(chart.render({"probes": probes}), "DaemonSet")["spec"]["template"]["spec"]
    assert {"name": "RDMA_DRA_SWITCH_QUERIES", "value": value} in pod["containers"][0]["env"]


def test_the_manuals_values_mount_a_provider():
    manual = (chart.ROOT / "docs/troubleshooting.md").read_text()
    values = yaml.safe_load(re.search(r"^node:\n  extraVolumes:[^`]*", manual, re.MULTILINE)[0])
    pod = one(chart.render(values), "DaemonSet")["spec"]["template"]["spec"]
    assert values["node"]["extraVolumes"][0] in pod["volumes"]
    assert values["node"]["extraVolumeMounts"][0] in pod["containers"][0]["volumeMounts"]


def test_only_a_cluster_that_lacks_dra_makes_helm_leave_anything_out(tmp_path, monkeypatch):
    online = "--api-versions=apps/v1/Deployment"
    expected, installed = chart.render(), chart.render({}, online)
    assert "helm.sh/hook" not in str(expected)
    # This Helm cannot forget an API, so a copy of the chart asks for ones that it never knew.
    monkeypatch.setattr(chart, "CHART", shutil.copytree(chart.CHART, tmp_path / "chart"))
    for path in chart.CHART.glob("templates/*"):
        path.write_text(re.sub(r'(?<=APIVersions.Has ")(?!apps/)', "no.", path.read_text()))
    assert chart.render() == expected
    assert "DeviceClass" not in {each["kind"] for each in chart.render({}, online)}
    assert chart.render({"assumeDRA": True}, online) == installed


def test_on_openshift_the_agent_may_be_privileged_and_the_controller_names_no_user():
    for flags in ([], ["--api-versions=security.openshift.io/v1"]):
        documents = chart.render({}, *flags)
        rules = [rule for each in documents for rule in each.get("rules", ())]
        sccs = [r["resourceNames"] for r in rules if "securitycontextconstraints" in r["resources"]]
        security = one(documents, "Deployment")["spec"]["template"]["spec"]["securityContext"]
        assert (sccs, "runAsUser" in security) == (
            ([["privileged"]], False) if flags else ([], True)
        )


@pytest.mark.parametrize(("value", "on"), [(True, True), (None, True), (False, False)])
def test_the_controller_evicts_and_may_evict_unless_it_is_told_not_to(value, on):
    documents = chart.render({"controller": {"evictStuckPods": value}})
    (container,) = one(documents, "Deployment")["spec"]["template"]["spec"]["containers"]
    assert {"name": "RDMA_DRA_EVICT_STUCK_PODS", "value": str(on).lower()} in container["env"]
    rules = [rule for each in documents for rule in each.get("rules", ())]
    assert any("pods/eviction" in rule["resources"] for rule in rules) == on


@pytest.mark.parametrize(
    ("values", "on", "may"),
    [
        ({}, "true", True),
        ({"evictStuckPods": False}, "false", False),
        ({"evictStuckPods": False, "evictAnnotatedPods": True}, "true", True),
        ({"evictAnnotatedPods": False}, "false", True),
    ],
)
def test_evicting_annotated_pods_follows_stuck_pods_unless_it_is_set(values, on, may):
    documents = chart.render({"controller": values})
    (container,) = one(documents, "Deployment")["spec"]["template"]["spec"]["containers"]
    assert {"name": "RDMA_DRA_EVICT_ANNOTATED_PODS", "value": on} in container["env"]
    rules = [rule for each in documents for rule in each.get("rules", ())]
    assert any("pods/eviction" in rule["resources"] for rule in rules) == may


def test_the_pod_monitor_is_optional_and_selects_the_agents():
    assert all(document["kind"] != "PodMonitor" for document in chart.render())
    documents = chart.render({"metrics": {"podMonitor": {"create": True}}})
    labels = one(documents, "DaemonSet")["spec"]["template"]["metadata"]["labels"]
    assert one(documents, "PodMonitor")["spec"]["selector"]["matchLabels"].items() <= labels.items()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mode": "all"}, "/mode"),
        ({"kubeletdir": "/x"}, "kubeletdir"),
        ({"config": {"groups": [{"name": "a", "match": {"vendorID": 5555}}]}}, "vendorID"),
        ({"config": {"groups": [{"name": "a", "share": 2}]}}, "share"),
        ({"deviceClasses": {"extendedResourceNames": True}}, "needs mode: dra"),
    ],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(chart.RenderError, match=message):
        chart.render(values)


def test_an_agent_cannot_touch_another_nodes_slices_or_allocate(node, make_node):
    node.start()
    (item,) = node.slices()
    intruder = node.cluster.client_for(make_node(node.cluster).token_file.read_text())
    forged = {"metadata": {"name": "forged"}, "spec": item["spec"]}
    for attempt in (
        lambda: intruder.create(SLICES, forged),
        lambda: intruder.replace(SLICES, item | {"spec": item["spec"] | {"devices": []}}),
        lambda: intruder.delete(SLICES, item["metadata"]["name"]),
    ):
        with pytest.raises(ApiError, match="may write only"):
            attempt()
    with pytest.raises(ApiError, match="must be bound"):
        node.cluster.client_for(node.cluster.token("node")).create(SLICES, forged)
    with pytest.raises(ApiError, match="forbidden"):
        intruder.merge(NODES, {"metadata": {"name": node.name, "labels": {"a": "b"}}})


def publish_gpus(node):
    """A stand-in for a GPU driver, with one GPU, below the root of the sixth NIC."""
    device = {"name": "gpu-5", "attributes": {PCIE_ROOT: {"string": "pci0000:88"}}}
    pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": GPU_DRIVER, "nodeName": node.name, "pool": pool, "devices": [device]}
    node.client.create(SLICES, {"metadata": {"name": f"{node.name}-gpu"}, "spec": spec})
    if not node.client.find(DEVICE_CLASSES, GPU_DRIVER):
        node.client.create(DEVICE_CLASSES, objects.device_class(GPU_DRIVER, GPU_DRIVER))


def run_example(make_node, cluster, name, shares=1):
    """Gives the attributes of each NIC that the scheduler chose for the example's pod."""
    node = make_node(cluster, populate=lambda host: hosts.gpu_server(host.root))
    node.configure(node_config({"name": "ib", "shares": shares}))
    node.start()
    publish_gpus(node)
    cluster.plane.kubectl(
        "apply", "-n", node.namespace, "-f", str(chart.ROOT / f"deploy/examples/{name}.yaml")
    )
    claim = node.scheduled(fields.ref(node.client.get(PODS, name, node.namespace)))
    devices = node.devices()
    return {
        device_of(device.device_name): devices[device.device_name]["attributes"]
        for device in node.prepare(claim).devices
    }


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_is_valid(alpha_cluster, example):
    flags = ["--dry-run=server", "--validate=strict", "-f", str(example)]
    assert "created" in alpha_cluster.plane.kubectl("apply", *flags)


def test_example_one_nic(make_node, cluster):
    assert len(run_example(make_node, cluster, "one-nic")) == 1


def test_example_selector(make_node, cluster):
    (attributes,) = run_example(make_node, cluster, "selector").values()
    assert attributes[NUMA_NODE] == {"int": 1}


def test_example_several_nics(make_node, cluster):
    nics = run_example(make_node, cluster, "several-nics")
    assert len(nics) == 4
    assert len({attributes[NUMA_NODE]["int"] for attributes in nics.values()}) == 1


def test_example_gpu_and_nic(make_node, cluster):
    (attributes,) = run_example(make_node, cluster, "gpu-and-nic").values()
    assert attributes["rdmaDevice"] == {"string": "mlx5_5"}


def test_a_claim_for_two_shares_gets_two_nics_with_no_constraint(node):
    node.configure(node_config({"name": "roce", "shares": 2}))
    node.start()
    claim = node.scheduled(node.submit(objects.devices("rdma-roce", count=2)))
    assert len(set(map(device_of, node.allocated(claim)))) == 2


def test_example_distinct_nics_by_replica(make_node, cluster):
    assert len(run_example(make_node, cluster, "distinct-nics-replicas", shares=4)) == 2


def test_example_distinct_nics_by_capacity(make_node, alpha_cluster):
    assert len(run_example(make_node, alpha_cluster, "distinct-nics-capacity", shares=4)) == 2


def test_example_extended_resource_is_served_by_a_class(alpha_node):
    node, plane = alpha_node, alpha_node.cluster.plane
    node.cluster.install({"mode": "dra", "deviceClasses": {"extendedResourceNames": True}})
    try:
        node.start("--mode=dra")
        plane.kubectl(
            "apply",
            "-n",
            node.namespace,
            "-f",
            str(chart.ROOT / "deploy/examples/extended-resource.yaml"),
        )
        (claim,) = eventually(
            lambda: [c for c in node.client.list(CLAIMS, node.namespace) if c["status"]]
        )
        assert claim["status"]["allocation"]["devices"]["results"][0]["driver"] == DRIVER
        assert node.container(fields.ref(claim))[0][0] == "/dev/infiniband/uverbs1"
    finally:
        node.cluster.install()


def test_a_group_called_compute_keeps_that_class_and_a_sample_is_chosen_by_name():
    def selector(values):
        (found,) = (d for d in chart.render(values) if d["metadata"]["name"] == "rdma-compute")
        return found["spec"]["selectors"]

    assert selector({}) == objects.compute_class()["spec"]["selectors"]
    assert 'group == "compute"' in str(selector({"config": {"groups": [{"name": "compute"}]}}))
    for value, flags in ((True, []), ("gb200", ["--sample=gb200"])):
        pod = one(chart.render({"simulate": value}), "DaemonSet")["spec"]["template"]["spec"]
        assert pod["initContainers"][0]["args"] == ["demo", "--sample-host=/host", *flags]


def test_the_class_of_a_default_resource_name_leaves_out_front_end_ports():
    rendered = chart.render({"mode": "dra", "deviceClasses": {"extendedResourceNames": True}})
    specs = [each["spec"] for each in rendered if each["kind"] == "DeviceClass"]
    without = {each.get("extendedResourceName") for each in specs if "frontend" in str(each)}
    assert without == {"nvidia.com/ib0", "nvidia.com/rdma0"}
