{{- if not .Values.existingConfigMap.name }}
{{- include "rdma-dra.checkConfig" .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rdma-dra.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
data:
  config.yaml: |
    apiVersion: rdma.dra.internal/v1alpha1
    kind: NodeConfig
    {{- omit .Values.config "apiVersion" "kind" | toYaml | nindent 4 }}
{{- end }}
