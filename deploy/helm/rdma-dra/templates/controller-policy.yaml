{{- if and .Values.admissionPolicy.create .Values.controller.create (include "rdma-dra.servesClaims" .) }}
{{- $name := printf "%s-controller" (include "rdma-dra.name" .) }}
# RBAC cannot confine a patch to some fields of an object.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["", rdma.dra.internal]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [nodes, rdmanodes]
  matchConditions:
    - name: controller
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - name: labels
      expression: '["rdma.dra.internal/fabric", "rdma.dra.internal/block"]'
  validations:
    - expression: >-
        [variables.new, variables.old].all(each, each.metadata.?labels.orValue({}).all(key,
        key in variables.labels ||
        variables.new.metadata.?labels[?key] == variables.old.metadata.?labels[?key]))
      message: the controller may write only the labels rdma.dra.internal/fabric and rdma.dra.internal/block
    - expression: >-
        ["annotations", "finalizers", "ownerReferences"].all(key,
        variables.new.metadata[?key] == variables.old.metadata[?key])
      message: the controller may write no metadata but its labels
    - expression: >-
        [variables.new, variables.old].all(each, each.?spec.orValue({}).all(key,
        key == "probes" || variables.new.?spec[?key] == variables.old.?spec[?key]))
      message: the controller may write no spec but an RdmaNode's probes
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
