{{- if .Values.metrics.podMonitor.create }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "rdma-dra.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
    {{- with .Values.metrics.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "rdma-dra.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.metrics.podMonitor.interval }}
      honorLabels: true  # on rdma_dra_device_holder_info, `namespace` and `pod` are the holder's
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
