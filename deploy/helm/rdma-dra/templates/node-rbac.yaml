{{- $name := printf "%s-node" (include "rdma-dra.name" .) }}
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
  {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
  # To see the holder of an extended resource end, and which claims are about to be prepared.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # For the labels of its own Node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # For its cordons, and for the taints that count for extended resources too.
  - apiGroups: [rdma.dra.internal]
    resources: [rdmanodes]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list, watch]
  # To report its config, its neighbours and its probes.
  - apiGroups: [rdma.dra.internal]
    resources: [rdmanodes]
    verbs: [create]
  - apiGroups: [rdma.dra.internal]
    resources: [rdmanodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # For a group's network.subnet, which must not overlap the service range.
  - apiGroups: [networking.k8s.io]
    resources: [ipaddresses]
    verbs: [list, create, delete]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  {{- if ne .Values.mode "device-plugin" }}
  # For the owner reference of its slices.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  # list is used only to find the claim of a damaged ledger file.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch]
  # Kubernetes 1.36 also asks for this, to write status.devices.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [rdma.dra.internal]
    verbs: ["associated-node:patch", "associated-node:update"]
  {{- end }}
  {{- if include "rdma-dra.servesClaims" . }}
  # To lower its extended resources at once, and to remove one that a device plugin left behind.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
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
  # To apply an edit of its config without waiting for the kubelet to update the volume.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "rdma-dra.configMap" . | quote }}]
    verbs: [list, watch]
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
