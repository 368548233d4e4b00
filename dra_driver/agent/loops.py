"""Every long-lived thread of the agent, besides the gRPC and HTTP servers' own.

A reconciler's row gives its name, its pass, the most seconds between two passes, and the signals
that trigger one sooner. A spawned function blocks in a watch, a socket or a child process.
"""

from dataclasses import replace
from functools import partial

from dra_driver.agent.fabric.inspection.inspector import Inspector
from dra_driver.agent.monitor import conditions_socket
from dra_driver.agent.parts import Parts
from dra_driver.agent.publish import stale_resources
from dra_driver.agent.publish.allocatable import Allocatable
from dra_driver.host import uevents
from dra_driver.host.net import link_events
from dra_driver.runtime.runner import Reconciler, Runner

_with_api = partial(Reconciler, debounce=0.05, calls_api=True)


def start_watches(parts: Parts, runner: Runner) -> None:
    """Both agents of a rolling update run these, before they first read the host."""
    if watches := parts.watches:
        runner.spawn("node-watch", partial(watches.nodes.run, runner.stopping))
        runner.spawn("rdma-node-watch", partial(watches.rdma_nodes.run, runner.stopping))
        runner.spawn("pod-watch", partial(watches.watch_pods, runner.stopping))
        if parts.device_plugin:
            runner.spawn("taint-rules", partial(watches.rules.run, runner.stopping))


def start_monitoring(parts: Parts, runner: Runner) -> None:
    """Both agents run these, since both serve claims."""
    root, scanner, files = parts.options.host_root, parts.monitor.scanner, parts.files
    # A rescan is not urgent: a new device sends many uevents, and is whole only after the last.
    triggers = [scanner.rescan_requested, files.nics.changed, *parts.sources.triggers]
    urgent = [scanner.poll_requested, files.fabric.changed]
    # The resync is the fallback poll, for ports that send no netlink event.
    monitor = parts.monitor.reconcile
    runner.start(Reconciler("monitor", monitor, 1, triggers, debounce=0.1, urgent=urgent))
    runner.spawn("uevents", partial(uevents.follow, root, scanner.rescan_soon, runner.stopping))
    runner.spawn("link-events", partial(link_events.listen, root, scanner.poll_soon))
    if watch := parts.config_file.watch:
        runner.spawn("config-map-watch", partial(watch.informer.run, runner.stopping))
    runner.start(Reconciler("config", parts.config_file.reload, 1))
    runner.start(Reconciler("state-files", files.sync, 2, [each.changed for each in files.all]))
    # Neither a disk that fails nor the other agent's writes send a signal.
    runner.start(Reconciler("ledger", parts.ledger.refresh, 2))
    if dra := parts.dra:
        runner.start(Reconciler("dra", lambda: dra.endpoint.reconcile(dra.wanted), 2))
    if watches := parts.reservations.watches:  # A standby agent is then ready to take over.
        triggers = [watches.pods_changed, parts.monitor.changed]
        runner.start(
            _with_api("reservations", parts.reservations.reconcile, 60, triggers, debounce=0)
        )


def start_finding_holders(parts: Parts, runner: Runner) -> None:
    """The active agent runs these before it advertises anything."""
    runner.spawn("nri", partial(parts.nri_connection.run, runner.stopping))
    runner.start(Reconciler("sandboxes", parts.sandboxes.reconcile, 2, calls_api=True))
    runner.start(_with_api("addresses", parts.ipam.release_unused, 2, [parts.ipam.changed]))


def start_advertising(parts: Parts, runner: Runner) -> None:
    """Only the active agent runs these, since two would undo each other's work."""
    monitor, start, stop = parts.monitor, runner.start, runner.stopping
    devices, both = [monitor.changed], [monitor.changed, parts.ledger.changed]
    if plugin := parts.device_plugin:
        start(Reconciler("device-plugin", plugin.reconcile, 0.75))
    if plugin and parts.dra and parts.client and parts.watches:
        allocatable = Allocatable(parts.client, parts.watches, plugin.healthy_units, parts.clock)
        triggers = [plugin.sent, parts.watches.changed]
        start(_with_api("allocatable", allocatable.reconcile, 60, triggers))
    if dra := parts.dra:
        slices, status = dra.slices, dra.claim_status
        triggers = [parts.ledger.changed, slices.changed, dra.registered]
        publish = _with_api("slices", slices.reconcile, 60, triggers, last_error=slices.last_error)
        start(replace(publish, urgent=devices))
        runner.spawn("slice-watch", partial(slices.watch, stop))
        start(_with_api("claim-status", status.reconcile, 60, both, last_error=status.last_error))
    if parts.client and parts.watches and parts.options.mode == "dra":
        remove = partial(stale_resources.remove, parts.client, parts.watches, monitor)
        start(_with_api("stale-resources", remove, 60, [*devices, parts.watches.changed]))
    start(Reconciler("vfs", parts.vfs.reconcile, 60, both, debounce=0.2))
    start(Reconciler("unit-gc", parts.unit_gc.reconcile, 10, both, debounce=1))
    start(Reconciler("rdma-cm", parts.traffic_classes.restore_unused, 60, [parts.ledger.changed]))
    start(_with_api("claim-gc", parts.claim_gc.reconcile, 5))
    start(Reconciler("cdi", parts.allocator.sync_specs, 10, [*devices, parts.nri.changed]))
    start(_with_api("host-addresses", parts.host_addresses.reconcile, 10, devices))
    start(Reconciler("node-events", parts.events.reconcile, 5, both, debounce=0.1))
    start(Reconciler("link-audit", lambda: parts.audit.reconcile(monitor.snapshot), 5))
    if recorder := parts.recorder:
        start(_with_api("event-writer", recorder.write_next, 60, [recorder.changed]))
    if fabric := parts.fabric:
        publisher = fabric.publisher
        triggers, urgent = [*both, *fabric.triggers], fabric.urgent_triggers
        start(Reconciler("fabric", fabric.reconcile, 10, triggers, debounce=0.05, urgent=urgent))
        start(_with_api("rdma-node", publisher.reconcile, 5, publisher.triggers, debounce=0))
        start(Reconciler("inspections", Inspector(fabric).reconcile, 60, [fabric.watches.changed]))
        if parts.options.switch_queries:
            triggers = [fabric.endpoints_changed]
            start(Reconciler("switch-queries", fabric.queries.reconcile, 15, triggers, debounce=1))
        runner.spawn("prober", partial(fabric.prober.run, stop))
        runner.spawn("lldp", partial(fabric.listener.run, stop))
    directory = parts.kubelet.plugin_directory
    serve = partial(conditions_socket.serve, directory, parts.host, lambda: monitor.snapshot)
    runner.spawn("conditions", serve)
