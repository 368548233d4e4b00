{{- define "rdma-dra.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 48 | trimSuffix "-" -}}
{{- end -}}

{{- define "rdma-dra.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "rdma-dra.labels" -}}
{{ include "rdma-dra.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{- define "rdma-dra.configMap" -}}
{{- .Values.existingConfigMap.name | default (include "rdma-dra.name" .) -}}
{{- end -}}

{{- define "rdma-dra.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/*
Not empty if Helm has asked a cluster for its APIs. `helm template` knows versions, and no kinds.
Its output gets no delete hooks, which `kubectl apply` would run at once.
*/}}
{{- define "rdma-dra.seesCluster" -}}
{{- if .Capabilities.APIVersions.Has "apps/v1/Deployment" }}true{{ end -}}
{{- end -}}

{{/* Not empty unless the cluster is known to lack DRA. */}}
{{- define "rdma-dra.hasDRA" -}}
{{- if or .Values.assumeDRA (not (include "rdma-dra.seesCluster" .)) (.Capabilities.APIVersions.Has "resource.k8s.io/v1") }}true{{ end -}}
{{- end -}}

{{/* Not empty where claims are served. On an older cluster the device plugin runs alone. */}}
{{- define "rdma-dra.servesClaims" -}}
{{- if and (ne .Values.mode "device-plugin") (include "rdma-dra.hasDRA" .) }}true{{ end -}}
{{- end -}}

{{/* Not empty from Kubernetes 1.33, which has admission policies and puts the node in a pod's token. */}}
{{- define "rdma-dra.confinesAgents" -}}
{{- if or (include "rdma-dra.hasDRA" .) (.Capabilities.APIVersions.Has "networking.k8s.io/v1/IPAddress") }}true{{ end -}}
{{- end -}}

{{/* Scheduling settings, given a workload's values. */}}
{{- define "rdma-dra.placement" -}}
{{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $ $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The port and probes of either container. */}}
{{- define "rdma-dra.probes" -}}
ports:
  - name: http
    containerPort: {{ .Values.metrics.port }}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 20
  timeoutSeconds: 10
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end -}}

{{/* A bare off reads as false. */}}
{{- define "rdma-dra.probeMode" -}}
{{- .Values.probes.mode | default "off" -}}
{{- end -}}
