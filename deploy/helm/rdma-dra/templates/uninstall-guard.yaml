{{- if and .Values.admissionPolicy.create .Values.controller.create (include "rdma-dra.servesClaims" .) (include "rdma-dra.seesCluster" .) }}
{{- $name := printf "%s-uninstall" (include "rdma-dra.name" .) }}
# The controller keeps a Lease of this name while pods need the driver. Helm deletes an object of a
# hook's name before it creates the hook, and the policy below denies that, which stops the uninstall.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: rdma-dra-claims-held
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchLabels: {rdma.dra.internal/claims-held: "true"}
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: ["*"]
        operations: [DELETE]
        resources: [leases]
  validations:
    # Kubernetes's own controllers pass, so that the namespace can still be deleted.
    - expression: >-
        request.userInfo.username in [
        "system:serviceaccount:{{ .Release.Namespace }}:{{ include "rdma-dra.name" . }}-controller",
        "system:serviceaccount:kube-system:generic-garbage-collector",
        "system:serviceaccount:kube-system:namespace-controller",
        "system:kube-controller-manager"]
      reason: Forbidden
      message: >-
        pods still hold RDMA claims or whole Ethernet NICs, and need the driver when they end: delete
        the pods that `kubectl rdma` lists with those, or pass --no-hooks to uninstall regardless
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
