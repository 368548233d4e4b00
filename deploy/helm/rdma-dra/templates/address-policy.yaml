{{- if and .Values.admissionPolicy.create (include "rdma-dra.confinesAgents" .) }}
{{- $name := printf "%s-addresses" (include "rdma-dra.name" .) }}
{{- $accounts := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "rdma-dra.name" .) }}
# RBAC cannot tell our IPAddress objects from those of Services, or one node's from another's.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [networking.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [ipaddresses]
  matchConditions:
    - name: driver
      expression: request.userInfo.username in ["{{ $accounts }}-node", "{{ $accounts }}-controller"]
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    - name: target
      expression: 'dyn(request.operation == "CREATE" ? object : oldObject)'
  validations:
    - expression: >-
        variables.target.metadata.?labels[?"ipaddress.kubernetes.io/managed-by"].orValue("") ==
        "rdma.dra.internal"
      message: rdma-dra may write only the addresses that it manages
    # A name too long for a label is hashed there.
    - expression: >-
        request.userInfo.username == "{{ $accounts }}-controller" ||
        (variables.target.spec.parentRef.resource == "nodes" &&
        variables.target.spec.parentRef.name == variables.node &&
        (size(variables.node) > 63 ||
        variables.target.metadata.?labels[?"rdma.dra.internal/node"].orValue("") == variables.node))
      messageExpression: '"the agent on " + variables.node + " may write only the addresses of that node"'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
{{- $services := printf "%s-service-addresses" (include "rdma-dra.name" .) }}
# A Service is refused an address that any IPAddress object has.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $services }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: networking.k8s.io/v1, kind: ServiceCIDR}
  matchConstraints:
    resourceRules:
      - apiGroups: [networking.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [ipaddresses]
  matchConditions:
    - name: driver
      expression: request.userInfo.username in ["{{ $accounts }}-node", "{{ $accounts }}-controller"]
  validations:
    - expression: '!params.spec.cidrs.exists(each, cidr(each).containsIP(string(object.metadata.name)))'
      messageExpression: >-
        object.metadata.name + " is for Services (ServiceCIDR " + params.metadata.name +
        "): give the group's network another subnet"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $services }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  policyName: {{ $services }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
{{- end }}
