"""A host's devices and their conditions at this moment, for commands that look once and exit."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path

from dra_driver.agent.monitor import conditions_socket
from dra_driver.agent.state_files import StateFiles
from dra_driver.health import checks, mtu
from dra_driver.health.observation import AgentStatus, NodeFacts, Observation, Presence
from dra_driver.host import classification, pci
from dra_driver.host.discovery import Host, Reading
from dra_driver.host.net import rdma_netlink
from dra_driver.host.nic_history import NicHistory, NodeHistory
from dra_driver.host.scan import discover
from dra_driver.host.vf_pools import VfPool
from dra_driver.model import Config, DeviceState, Link, Scope


def scan_once(host: Host, config: Config, directory: Path | None = None) -> list[DeviceState]:
    """Runs the agent's own checks on one reading.

    With the agent's plugin `directory`, it adds what one reading cannot show: the state files'
    history and cordons, and every condition that the running agent has.
    """
    history, cordons, from_agent = NodeHistory(), None, None
    pools: Mapping[str, VfPool] = {}
    if directory:
        files = StateFiles(directory)
        config, history = files.with_labels(config), files.history_of(host)
        pools = files.vf_pools(host.boot_id())
        from_agent = conditions_socket.ask(directory, host)
        cordons = files.cordons.value if from_agent is None else None
    readings, gpus = discover(host, history.used_ports()), pci.gpus(host.sys)
    history.learn(readings, gpus)
    absent = history.records.keys() - {reading.device.name for reading in readings}
    expected = (name for name in sorted(absent) if history.records[name].is_expected)
    readings += [Reading(history.records[name].device(name), Link()) for name in expected]
    agent = AgentStatus(exclusive_netns=bool(rdma_netlink.exclusive(host.path)))
    facts = NodeFacts(cordons=cordons.cordons if cordons else {}, vf_pools=pools, agent=agent)
    states, classified = [], classification.classify(config, readings, history, gpus, pools=pools)
    links = {each.device.name: each.link for each in readings if each.device.name not in absent}
    rail_mtus = mtu.of_rails(state for name, (state, _) in classified.items() if name in links)
    for name, (state, baseline) in sorted(classified.items()):
        theirs = (from_agent or {}).get(name)
        if name in absent and (
            not state.offered or baseline.never_used or host.is_away(state.device)
        ):
            continue
        seen = Observation(
            state=state,
            baseline=baseline,
            presence=Presence.MISSING if name in absent else Presence.PRESENT,
            history=history.records.get(state.device.function_name) or NicHistory(),
            pf_link=links.get(state.device.function_name) if state.device.virtual else None,
            rail_mtus=rail_mtus,
            node=facts,
            now=time.time(),
        )
        own = checks.run(seen)
        if theirs is not None:  # Only the agent knows that an absent netdev is inside a pod.
            own = [
                each for each in own if each.rule.scope is not Scope.AGENT or state.device.netdev
            ]
        # This command may have been given another config, which decides what is tolerated.
        found = [dataclasses.replace(each, tolerated=False) for each in theirs or ()]
        states.append(state.with_conditions([*found, *own]))
    return states
