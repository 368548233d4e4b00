"""The checks of a node, from its NICs up to its kubelet and runtime."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.agent.state_files import StateFiles
from dra_driver.doctor import (
    drivers,
    fabric,
    findings,
    kubelet,
    links,
    probe_setup,
    rivals,
    selectors,
)
from dra_driver.doctor.machine import Machine
from dra_driver.doctor.runtime import RuntimeChecks
from dra_driver.host import sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.net import rdma_netlink
from dra_driver.model import Config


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
    files = StateFiles(paths.plugin_directory)
    config = files.with_labels(config)
    states = scan_once(host, config, paths.plugin_directory)
    states.sort(key=lambda state: sysfs.natural(state.device.kernel_name))
    exclusive = rdma_netlink.exclusive(settings.host_root)
    runtime = RuntimeChecks(machine, config, settings.nri_socket)
    needs_cdi = settings.use_cdi if config.pools else settings.mode != "device-plugin"
    return findings.run(
        {
            "devices": partial(drivers.devices, host, states, exclusive),
            "pci-driver": partial(drivers.pci_drivers, host, states),
            "ib_uverbs": partial(drivers.ib_uverbs, host, states),
            "rdma_ucm": partial(drivers.rdma_ucm, host),
            "link": partial(links.conditions, states),
            "agent": partial(links.agent, states),
            "link-rate": partial(links.rates, states),
            "firmware": partial(links.firmware, states),
            "roce-address": partial(links.roce_addresses, host, states),
            "neighbour": partial(fabric.neighbours, files),
            "probes": partial(fabric.probes, host, files),
            "arp": partial(probe_setup.arp, settings.host_root, states),
            "planes": partial(probe_setup.planes, states),
            "provider": partial(probe_setup.providers, host, states),
            "network": partial(links.networks, states),
            "pod-address": partial(links.pod_addresses, settings.host_root, states),
            "selector": partial(selectors.check, config, states),
            "kubelet-dir": partial(kubelet.check, machine, paths, settings.mode),
            "other-plugin": partial(rivals.check, paths, config, states),
            "cdi": partial(runtime.cdi, settings.cdi_dir, needed=needs_cdi),
            "nri": runtime.nri,
            "netns-mode": partial(runtime.netns_mode, exclusive),
            "memlock": partial(runtime.memlock, lifted=settings.unlimited_memlock),
        }
    )
