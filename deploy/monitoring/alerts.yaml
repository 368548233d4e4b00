# For the Prometheus Operator. Without it, put `spec.groups` in a rule file, and give each target a
# `node` label as the chart's PodMonitor does. Each `runbook_url` is a path in this repository: put
# the address of your copy before it.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: rdma-dra
spec:
  groups:
    - name: rdma-dra
      rules:
        - alert: RdmaHeldDeviceUnhealthy
          expr: rdma_dra_device_holder_info * on (instance, device) group_left (reason) rdma_dra_device_fault
          for: 30s
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds {{ $labels.device }} on {{ $labels.node }}, which is {{ $labels.reason }}"
            description: NCCL skips a dead NIC in silence, so the job is probably running slowly.
            runbook_url: docs/troubleshooting.md#rdmahelddeviceunhealthy
        - alert: RdmaDeviceUnhealthy
          expr: rdma_dra_device_fault{reason!="DriverNotReady"} and on (instance, device) rdma_dra_device_offered == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.device }} on {{ $labels.node }} is {{ $labels.reason }}"
            description: Unless that is tolerated or only reported, no new pod gets it. Run `rdma-dra doctor` on the node.
            runbook_url: docs/troubleshooting.md#rdmadeviceunhealthy
        - alert: RdmaDevicesWithheld
          expr: count by (node, reason) (rdma_dra_device_condition{reason=~"NriUnavailable|Misconfigured"})
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Healthy NICs on {{ $labels.node }} are withheld: {{ $labels.reason }}"
            description: No new pod gets them. Run `rdma-dra doctor` on the node.
            runbook_url: docs/troubleshooting.md#rdmadeviceswithheld
        - alert: RdmaDriverNotReady
          expr: count by (node) (rdma_dra_device_fault{reason="DriverNotReady"})
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "The Network Operator's driver on {{ $labels.node }} is still not ready"
            description: No new pod gets a NIC there. Look at the operator's driver pod.
            runbook_url: docs/troubleshooting.md#rdmadrivernotready
        - alert: RdmaLinkErrors
          # A NIC that is withheld with no fault is cordoned. What its counters gained then is no news.
          expr: >-
            (increase(rdma_dra_device_errors_total{counter=~"link_error_recovery|link_downed"}[15m]) > 2
            or increase(rdma_dra_device_errors_total{counter="symbol_error"}[15m]) > 30)
            unless on (instance, device)
            count_over_time((rdma_dra_device_condition{effect!="report"} unless on (instance, device) rdma_dra_device_fault)[16m:30s])
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.counter }} is rising for {{ $labels.device }} on {{ $labels.node }}"
            description: The cable or a transceiver is probably failing.
            runbook_url: docs/troubleshooting.md#rdmalinkerrors
        - alert: RdmaLinkWorsening
          expr: rdma_dra_device_condition{reason="LinkErrors"}
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The link of {{ $labels.device }} on {{ $labels.node }} is getting worse"
            description: It stays on offer. Run `rdma-dra doctor` on the node, which names the sign.
            runbook_url: docs/troubleshooting.md#rdmalinkworsening
        - alert: RdmaQosMismatch
          expr: count by (node) (rdma_dra_device_condition{reason="QosMismatch"})
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Lossless settings on {{ $labels.node }} do not fit"
            description: RDMA there may lose packets under load. Run `rdma-dra doctor` on the node.
            runbook_url: docs/troubleshooting.md#rdmaqosmismatch
        - alert: RdmaPortPaused
          # The agent reads these counters every 5 minutes.
          expr: rate(rdma_dra_device_pause_seconds_total[20m]) > 0.25
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.device }} on {{ $labels.node }} is paused over a quarter of the time, in the direction {{ $labels.direction }}"
            description: If it receives the pauses, the fabric is congested. If it sends them, this host is the slow receiver.
            runbook_url: docs/troubleshooting.md#rdmaportpaused
        - alert: RdmaFirmwareUnhealthy
          expr: rdma_dra_device_firmware_healthy == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "The reporter {{ $labels.reporter }} of {{ $labels.device }} on {{ $labels.node }} is in error"
            description: Its driver has not recovered. Run `devlink health` on the node.
            runbook_url: docs/troubleshooting.md#rdmafirmwareunhealthy
        - alert: RdmaNicUnreachable
          expr: rdma_dra_probe_unreachable == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.device }} on {{ $labels.node }} has its link up, and no other NIC can reach it"
            description: A job on it hangs. New pods do not get it, unless `kubectl rdma --unhealthy` says that it is on offer.
            runbook_url: docs/troubleshooting.md#rdmanicunreachable
        - alert: RdmaFabricFault
          expr: max by (kind) (rdma_dra_controller_fabric_faults{kind!="Unreachable"}) > 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "The fabric has a fault of the kind {{ $labels.kind }}"
            description: Run `kubectl rdma fabric`, which names the NIC and the switch port.
            runbook_url: docs/troubleshooting.md#rdmafabricfault
        - alert: RdmaProbeLoss
          # Loss to one peer alone, or of every probe, may be no more than a dead agent at the far end.
          expr: >-
            count by (node, device) (
            sum without (size) (rate(rdma_dra_probe_lost_total[5m]))
            / sum without (size) (rate(rdma_dra_probe_lost_total[5m]) + rate(rdma_dra_probe_answered_total[5m]))
            > 0.02 < 0.9) > 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.device }} on {{ $labels.node }} loses probes to several peers"
            description: Its cable, its switch port or the uplinks of its leaf drop packets.
            runbook_url: docs/troubleshooting.md#rdmaprobeloss
        - alert: RdmaProberFailing
          expr: count by (node) (rdma_dra_probe_active{reason=~".*(prober|ibv_|libibverbs).*"} == 0)
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "The prober on {{ $labels.node }} does not work"
            description: Pods still get its NICs, but a black hole there would go unseen.
            runbook_url: docs/troubleshooting.md#rdmaproberfailing
        - alert: RdmaPodsRefused
          expr: increase(rdma_dra_prepare_errors_total[10m]) > 3 or increase(rdma_dra_allocate_errors_total[10m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "The agent on {{ $labels.node }} is refusing pods their NICs"
            description: The pods' Events and the agent's log give the cause.
            runbook_url: docs/troubleshooting.md#rdmapodsrefused
        - alert: RdmaAgentNotReady
          expr: rdma_dra_ready == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The agent on {{ $labels.node }} is not ready"
            description: Its /readyz says what it waits for.
            runbook_url: docs/troubleshooting.md#rdmaagentnotready
        - alert: RdmaWritesFailing
          expr: rdma_dra_writes_current == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "The agent on {{ $labels.node }} cannot write its {{ $labels.resource }}"
            description: A dead link may still be on offer there, or its holder may not know. The agent's /readyz gives the cause.
            runbook_url: docs/troubleshooting.md#rdmawritesfailing
        - alert: RdmaConfigInvalid
          expr: rdma_dra_config_valid == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "The agent on {{ $labels.node }} rejected a config edit"
            description: It runs on the last good config, but would not start with this one. Run `rdma-dra config check`.
            runbook_url: docs/troubleshooting.md#rdmaconfiginvalid
        - alert: RdmaLedgerTrouble
          expr: rdma_dra_ledger_writable == 0 or rdma_dra_ledger_damaged_files > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "The ledger on {{ $labels.node }} is unwritable or damaged"
            description: New pods there cannot get some or all NICs. The Node's Events say which.
            runbook_url: docs/troubleshooting.md#rdmaledgertrouble
        - alert: RdmaControllerNotWorking
          expr: max(rdma_dra_controller_synced) == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: No controller leads with a current copy of the cluster
            description: Pods still start, but get no Events about their NICs. The controller's /readyz gives the cause.
            runbook_url: docs/troubleshooting.md#rdmacontrollernotworking
        - alert: RdmaEvictionsLimited
          expr: sum(rdma_dra_controller_warnings{reason="RdmaEvictionLimited"}) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: NICs have failed on so many nodes that evictions have stopped
            description: Jobs that asked for a restart are waiting. Run `kubectl rdma fabric` to find the common cause.
            runbook_url: docs/troubleshooting.md#rdmaevictionslimited
