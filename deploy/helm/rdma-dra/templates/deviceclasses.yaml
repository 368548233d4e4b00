{{- if and .Values.deviceClasses.create (include "rdma-dra.servesClaims" .) }}
{{- if ne (toString .Values.deviceClasses.catchAll) "false" }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "rdma.dra.internal"
{{- $taken := false }}
{{- range .Values.config.groups }}
{{- $taken = or $taken (and (eq .name "compute") (ne (toString .dra) "false")) }}
{{- end }}
{{- if not $taken }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma-compute
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "rdma.dra.internal" && device.attributes["rdma.dra.internal"].?role.orValue("") == "compute"
{{- end }}
{{- end }}
{{- $names := dict }}
{{- range .Values.config.groups }}
{{- if ne (toString .dra) "false" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma-{{ .name }}
  labels: {{- include "rdma-dra.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "rdma.dra.internal" && device.attributes["rdma.dra.internal"].group == {{ quote .name }}
  {{- if and $.Values.deviceClasses.extendedResourceNames .resourceName }}
  {{- /* As with the device plugin, a default resource name must not mix rails with front-end ports. */}}
  {{- if and (has .resourceName (list "nvidia.com/ib0" "nvidia.com/rdma0")) (empty (omit (.match | default dict) "linkLayer")) }}
    - cel:
        expression: device.attributes["rdma.dra.internal"].?role.orValue("") != "frontend"
  {{- end }}
  {{- if ne $.Values.mode "dra" }}
  {{- fail (printf "deviceClasses.extendedResourceNames needs mode: dra, because in mode both a node would serve %s by the device plugin and by the class rdma-%s at once. To switch one node at a time, also set node.updateStrategy.type=OnDelete" .resourceName .name) }}
  {{- end }}
  {{- if hasKey $names .resourceName }}
  {{- fail (printf "groups %s and %s both have the resourceName %s, but only one DeviceClass can serve it: merge the groups, or rename one resource" (get $names .resourceName) .name .resourceName) }}
  {{- end }}
  {{- $_ := set $names .resourceName .name }}
  extendedResourceName: {{ .resourceName }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
