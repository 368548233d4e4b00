"""The checks of a node, from its NICs up to its kubelet and runtime."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dra_driver.doctor import drivers, fabric, findings, kubelet, links, rivals, selectors
from dra_driver.doctor.machine import Machine
from dra_driver.doctor.runtime import RuntimeChecks
from dra_driver.host import labels, memory, sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.net import rdma_netlink
from dra_driver.host.survey import survey
from dra_driver.model import Config
from dra_driver.node.kubelet import Kubelet


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Settings holds the agent's flags of the same names."""

    host_root: Path
    mode: str
    kubelet_dir: Path
    cdi_dir: Path
    nri_socket: Path
    use_cdi: bool
    unlimited_memlock: bool


def examine(settings: Settings, config: Config) -> findings.Report:
    host, machine = Host(settings.host_root), Machine(settings.host_root)
    paths = Kubelet(settings.kubelet_dir)
    config = labels.applied(config, labels.load(paths.plugin_directory))
    offers = survey(host, config, memory.path_in(settings.kubelet_dir))
    offers.sort(key=lambda offer: sysfs.natural(offer.device.kernel_name))
    exclusive = rdma_netlink.exclusive(settings.host_root)
    runtime = RuntimeChecks(machine, config, settings.nri_socket)
    needs_cdi = settings.use_cdi if config.pools else settings.mode != "device-plugin"
    return findings.run(
        {
            "devices": partial(drivers.devices, host, offers, exclusive),
            "pci-driver": partial(drivers.pci_drivers, host, offers),
            "ib_uverbs": partial(drivers.ib_uverbs, host, offers),
            "rdma_ucm": partial(drivers.rdma_ucm, host),
            "link": partial(links.state, offers),
            "link-rate": partial(links.rates, offers),
            "firmware": partial(links.firmware, offers),
            "roce-address": partial(links.roce_addresses, host, offers),
            "neighbour": partial(fabric.neighbours, host, paths.plugin_directory),
            "probes": partial(fabric.probes, host, paths.plugin_directory),
            "network": partial(links.networks, offers, exclusive),
            "pod-address": partial(links.pod_addresses, settings.host_root, offers),
            "selector": partial(selectors.check, config, offers),
            "kubelet-dir": partial(kubelet.check, machine, paths, settings.mode),
            "other-plugin": partial(rivals.check, paths, config, offers),
            "cdi": partial(runtime.cdi, settings.cdi_dir, needed=needs_cdi),
            "nri": runtime.nri,
            "netns-mode": partial(runtime.netns_mode, exclusive),
            "memlock": partial(runtime.memlock, lifted=settings.unlimited_memlock),
        }
    )
