{{- if and .Values.controller.create (include "rdma-dra.servesClaims" .) }}
{{- $name := printf "%s-controller" (include "rdma-dra.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
rules:
  # patch is for the fabric and block labels.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  # To give each NIC its peers.
  - apiGroups: [rdma.dra.internal]
    resources: [rdmanodes]
    verbs: [list, watch, patch]
  # It watches only pods that are unscheduled or have failed. It also looks up the holders of a failed NIC.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  {{- if or (ne (toString .Values.controller.evictStuckPods) "false") .Values.controller.evictAnnotatedPods }}
  # For a pod that cannot start, and for one that has asked to be evicted when its NIC fails.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
  # A new leader lists the earlier Events, and a repeat raises the count of one.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, get, list, patch]
  # To sweep the addresses of dead holders.
  - apiGroups: [networking.k8s.io]
    resources: [ipaddresses]
    verbs: [list, delete]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaimtemplates, resourceslices]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch]
  # Kubernetes 1.36 also asks for this, to write status.devices.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [rdma.dra.internal]
    verbs: ["arbitrary-node:patch", "arbitrary-node:update"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]  # which cannot be confined to a name
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [rdma-dra-controller]
    verbs: [get, update]
  # This one exists while pods hold claims, and makes `helm uninstall` refuse.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [rdma-dra-claims-held]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
