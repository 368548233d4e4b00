{{- if and .Values.admissionPolicy.create (include "rdma-dra.confinesAgents" .) }}
{{- $name := printf "%s-node" (include "rdma-dra.name" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [nodes/status]
      - apiGroups: [rdma.dra.internal]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [rdmanodes, rdmanodes/status]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    - name: target
      expression: 'dyn(request.operation == "DELETE" ? oldObject : object)'
  validations:
    - expression: variables.node != ""
      message: the agent's token must be bound to a pod or a node
    - expression: >-
        request.resource.resource != "resourceslices" ||
        (variables.target.spec.?nodeName.orValue("") == variables.node &&
        variables.target.spec.pool.name == variables.node &&
        variables.target.spec.driver == "rdma.dra.internal")
      messageExpression: '"the agent on " + variables.node + " may write only the rdma.dra.internal slices of that node"'
    - expression: request.resource.resource != "nodes" || request.name == variables.node
      messageExpression: '"the agent on " + variables.node + " may write only the status of that node"'
    {{- /* A write of nodes/status can also change the labels, which steer other tenants' pods. */}}
    - expression: >-
        request.resource.resource != "nodes" ||
        (["labels", "annotations", "ownerReferences", "finalizers"].all(key,
        variables.target.metadata[?key] == dyn(oldObject).metadata[?key]) &&
        [variables.target, dyn(oldObject)].all(each, each.status.all(key,
        key in ["capacity", "allocatable"] ||
        variables.target.status[?key] == dyn(oldObject).status[?key])) &&
        ["capacity", "allocatable"].all(key,
        variables.target.status[?key].orValue({}).all(name, name in dyn(oldObject).status[?key].orValue({})) &&
        dyn(oldObject).status[?key].orValue({}).all(name, name.contains("/") ||
        variables.target.status[?key][?name] == dyn(oldObject).status[?key][?name])))
      message: the agent may change only the extended resources that its Node already has
    - expression: >-
        request.resource.resource != "rdmanodes" ||
        (variables.target.metadata.name == variables.node &&
        (request.operation != "CREATE" || !has(variables.target.spec)))
      messageExpression: '"the agent on " + variables.node + " may write only the status of its own RdmaNode"'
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
