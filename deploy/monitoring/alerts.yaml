# For the Prometheus Operator. Without it, put `spec.groups` in a rule file, and give each target a
# `node` label as the chart's PodMonitor does.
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
        - alert: RdmaDeviceUnhealthy
          expr: rdma_dra_device_fault{reason!="DriverNotReady"} and on (instance, device) rdma_dra_device_offered == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.device }} on {{ $labels.node }} is {{ $labels.reason }}"
            description: Unless its group tolerates that, no new pod gets it. Run `rdma-dra doctor` on the node.
        - alert: RdmaDriverNotReady
          expr: count by (node) (rdma_dra_device_fault{reason="DriverNotReady"})
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "The Network Operator's driver on {{ $labels.node }} is still not ready"
            description: No new pod gets a NIC there. Look at the operator's driver pod.
        - alert: RdmaLinkErrors
          expr: increase(rdma_dra_device_errors_total{counter=~"link_error_recovery|link_downed"}[15m]) > 2 or increase(rdma_dra_device_errors_total{counter="symbol_error"}[15m]) > 30
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.counter }} is rising for {{ $labels.device }} on {{ $labels.node }}"
            description: The cable or a transceiver is probably failing.
        - alert: RdmaPodsRefused
          expr: increase(rdma_dra_prepare_errors_total[10m]) > 3 or increase(rdma_dra_allocate_errors_total[10m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "The agent on {{ $labels.node }} is refusing pods their NICs"
            description: The pods' Events and the agent's log give the cause.
        - alert: RdmaAgentNotReady
          expr: rdma_dra_ready == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The agent on {{ $labels.node }} is not ready"
            description: Its /readyz says what it waits for.
        - alert: RdmaWritesFailing
          expr: rdma_dra_writes_current == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "The agent on {{ $labels.node }} cannot write its {{ $labels.resource }}"
            description: A dead link may still be on offer there, or its holder may not know. The agent's /readyz gives the cause.
        - alert: RdmaConfigInvalid
          expr: rdma_dra_config_valid == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "The agent on {{ $labels.node }} rejected a config edit"
            description: It runs on the last good config, but would not start with this one. Run `rdma-dra config check`.
        - alert: RdmaLedgerTrouble
          expr: rdma_dra_ledger_writable == 0 or rdma_dra_ledger_damaged_files > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "The ledger on {{ $labels.node }} is unwritable or damaged"
            description: New pods there cannot get some or all NICs. The Node's Events say which.
