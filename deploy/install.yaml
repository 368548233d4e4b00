# Rendered from deploy/helm/rdma-dra by `make generate`. Do not edit.
---
# Source: rdma-dra/templates/controller-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rdma-dra-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
---
# Source: rdma-dra/templates/node-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rdma-dra-node
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
---
# Source: rdma-dra/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: rdma-dra
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
data:
  config.yaml: |
    apiVersion: rdma.dra.internal/v1alpha1
    kind: NodeConfig
    groups:
    - match:
        linkLayer:
        - InfiniBand
      name: ib
      resourceName: nvidia.com/ib0
    - match:
        linkLayer:
        - Ethernet
      name: roce
      resourceName: nvidia.com/rdma0
    - name: other
---
# Source: rdma-dra/templates/rdmanode-crd.yaml
# Made from api/rdma-node.schema.json by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rdmanodes.rdma.dra.internal
spec:
  group: rdma.dra.internal
  scope: Cluster
  names:
    kind: RdmaNode
    plural: rdmanodes
    singular: rdmanode
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        description: What a node and the cluster tell each other. It has its Node's
          name, and is owned by it
        type: object
        properties:
          spec:
            type: object
            properties:
              cordons:
                description: The NICs that are out of service, by device name
                type: object
                maxProperties: 1024
                additionalProperties:
                  type: object
                  properties:
                    reason:
                      type: string
                      maxLength: 200
                    by:
                      type: string
                      maxLength: 128
                    at:
                      type: string
                      format: date-time
              probes:
                description: The controller's orders
                type: object
                x-kubernetes-map-type: atomic
                properties:
                  version:
                    description: The format of this part. A reader ignores one that
                      it does not know
                    type: integer
                  peers:
                    description: For each device, the NICs that it probes, as node/device,
                      and their addresses
                    type: object
                    maxProperties: 256
                    additionalProperties:
                      type: object
                      maxProperties: 16
                      additionalProperties:
                        type: string
                        maxLength: 80
                  inquiries:
                    description: Probes to send now, by inquiry and device
                    type: object
                    maxProperties: 64
                    additionalProperties:
                      type: object
                      maxProperties: 256
                      additionalProperties:
                        type: object
                        properties:
                          address:
                            type: string
                            maxLength: 80
                          peers:
                            type: object
                            maxProperties: 16
                            additionalProperties:
                              type: string
                              maxLength: 80
                          rounds:
                            type: integer
                            minimum: 1
                            maximum: 40
                  bandwidthTests:
                    description: This node's side of each bandwidth test, by test
                    type: object
                    maxProperties: 16
                    additionalProperties:
                      type: object
                      properties:
                        device:
                          type: string
                          maxLength: 64
                        address:
                          type: string
                          maxLength: 80
                        peer:
                          type: string
                          maxLength: 320
                        peerAddress:
                          type: string
                          maxLength: 80
                        secret:
                          description: Both ends prove with it that they were asked
                          type: string
                          maxLength: 16
                        first:
                          description: This end sends first
                          type: boolean
                  usualQos:
                    description: The lossless settings of most of the fabric, for
                      each device that differs
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 320
                  bandwidthFaults:
                    description: The NICs that are slow against three partners, by
                      device, with the fields of verdicts
                    type: object
                    maxProperties: 256
                    additionalProperties:
                      type: object
                      properties:
                        episode:
                          type: string
                          maxLength: 32
                        witnesses:
                          type: array
                          maxItems: 4
                          items:
                            type: string
                            maxLength: 320
                        withhold:
                          type: boolean
                        reason:
                          description: Unreachable, which is the default, PacketLoss
                            or LowBandwidth
                          type: string
                          maxLength: 64
                        host:
                          description: The IP address or LID that was probed
                          type: string
                          maxLength: 64
                        percent:
                          description: The share of the probes that was lost, or of
                            the expected rate that was reached
                          type: integer
                        expected:
                          description: The bits a second that NICs like it move
                          type: integer
                  verdicts:
                    description: The faults that witnesses have confirmed, by device
                    type: object
                    maxProperties: 256
                    additionalProperties:
                      type: object
                      properties:
                        episode:
                          type: string
                          maxLength: 32
                        witnesses:
                          type: array
                          maxItems: 4
                          items:
                            type: string
                            maxLength: 320
                        withhold:
                          type: boolean
                        reason:
                          description: Unreachable, which is the default, PacketLoss
                            or LowBandwidth
                          type: string
                          maxLength: 64
                        host:
                          description: The IP address or LID that was probed
                          type: string
                          maxLength: 64
                        percent:
                          description: The share of the probes that was lost, or of
                            the expected rate that was reached
                          type: integer
                        expected:
                          description: The bits a second that NICs like it move
                          type: integer
              inspections:
                description: The pods that `kubectl rdma diagnose` asks about now,
                  by request
                type: object
                maxProperties: 8
                additionalProperties:
                  type: object
                  properties:
                    version:
                      description: The format of this entry
                      type: integer
                    pods:
                      description: Their UIDs
                      type: array
                      maxItems: 128
                      items:
                        type: string
                        maxLength: 64
              bandwidthChecks:
                description: The bandwidth tests that `kubectl rdma check` wants now,
                  by test
                type: object
                maxProperties: 16
                additionalProperties:
                  type: object
                  properties:
                    device:
                      type: string
                      maxLength: 64
                    address:
                      type: string
                      maxLength: 80
                    peer:
                      type: string
                      maxLength: 320
                    peerAddress:
                      type: string
                      maxLength: 80
                    secret:
                      description: Both ends prove with it that they were asked
                      type: string
                      maxLength: 16
                    first:
                      description: This end sends first
                      type: boolean
              checks:
                description: Probes that `rdma-dra check` wants now, by check and
                  device
                type: object
                maxProperties: 16
                additionalProperties:
                  type: object
                  maxProperties: 256
                  additionalProperties:
                    type: object
                    properties:
                      address:
                        type: string
                        maxLength: 80
                      peers:
                        type: object
                        maxProperties: 16
                        additionalProperties:
                          type: string
                          maxLength: 80
                      rounds:
                        type: integer
                        minimum: 1
                        maximum: 40
          status:
            description: The agent's report
            type: object
            properties:
              agent:
                description: What `kubectl rdma` needs besides the fabric
                type: object
                properties:
                  config:
                    description: The config in force
                    type: object
                    properties:
                      digest:
                        description: The start of its SHA-256. Empty for the built-in
                          default
                        type: string
                        maxLength: 64
                      source:
                        description: NAMESPACE/NAME/KEY of the ConfigMap that the
                          agent follows
                        type: string
                        maxLength: 571
                      problem:
                        description: Why the agent refused a later config
                        type: string
                        maxLength: 1024
                  devices:
                    description: On a node that offers nothing to claims, its devices,
                      as JSON in the format of the slice annotation rdma.dra.internal/withheld
                    type: string
                    maxLength: 262144
              version:
                description: The format of this part. A reader ignores one that it
                  does not know
                type: integer
              probes:
                description: off, report or enforce
                type: string
                maxLength: 16
              nics:
                description: Each physical function, by device name
                type: object
                maxProperties: 256
                additionalProperties:
                  type: object
                  properties:
                    rdmaDevice:
                      type: string
                      maxLength: 64
                    rail:
                      description: Absent for a front-end NIC
                      type: string
                      maxLength: 64
                    neighbour:
                      description: The switch port at the far end of its cable
                      type: object
                      properties:
                        id:
                          type: string
                          maxLength: 64
                        name:
                          type: string
                          maxLength: 64
                        port:
                          type: string
                          maxLength: 64
                        uplinks:
                          type: array
                          maxItems: 8
                          items:
                            type: string
                            maxLength: 64
                    down:
                      type: boolean
                    network:
                      description: Its IP subnet, or its InfiniBand subnet and partition
                      type: string
                      maxLength: 64
                    address:
                      description: Where its prober answers
                      type: string
                      maxLength: 80
                    unprobed:
                      description: Why it has no address
                      type: string
                      maxLength: 320
                    paths:
                      description: 'For each peer: ok, small, lossy, partial, lost,
                        never or idle'
                      type: object
                      maxProperties: 16
                      additionalProperties:
                        type: string
                        maxLength: 16
                    episode:
                      description: Names the present spell in which no peer has answered
                      type: string
                      maxLength: 32
                    verdict:
                      description: The episode whose verdict the node has accepted
                      type: string
                      maxLength: 32
                    lossEpisode:
                      description: Names the present spell in which most paths lose
                        probes
                      type: string
                      maxLength: 32
                    lostFlows:
                      description: For each peer whose path is partial, the flow labels
                        that it loses
                      type: object
                      maxProperties: 16
                      additionalProperties:
                        type: array
                        maxItems: 16
                        items:
                          type: integer
                    tolerates:
                      description: The reasons of probes that its group accepts
                      type: array
                      maxItems: 8
                      items:
                        type: string
                        maxLength: 64
                    bandwidth:
                      description: Its latest bandwidth tests
                      type: object
                      properties:
                        model:
                          description: Only NICs with the same text are compared
                          type: string
                          maxLength: 64
                        boot:
                          type: string
                          maxLength: 64
                        changed:
                          description: The Unix time of the last boot or link change
                          type: integer
                        busy:
                          description: Why it cannot be tested now
                          type: string
                          maxLength: 320
                        results:
                          description: The newest comes first. Rates are in bits a
                            second
                          type: array
                          maxItems: 8
                          items:
                            type: object
                            properties:
                              test:
                                type: string
                                maxLength: 64
                              peer:
                                type: string
                                maxLength: 320
                              at:
                                description: A Unix time
                                type: integer
                              sent:
                                type: integer
                              received:
                                type: integer
                              starved:
                                description: A host was short of CPU, so the rates
                                  may be too low
                                type: boolean
                              problem:
                                description: Why nothing was measured
                                type: string
                                maxLength: 320
                        fault:
                          type: object
                          properties:
                            episode:
                              type: string
                              maxLength: 32
                            witnesses:
                              type: array
                              maxItems: 4
                              items:
                                type: string
                                maxLength: 320
                            withhold:
                              type: boolean
                            reason:
                              description: Unreachable, which is the default, PacketLoss
                                or LowBandwidth
                              type: string
                              maxLength: 64
                            host:
                              description: The IP address or LID that was probed
                              type: string
                              maxLength: 64
                            percent:
                              description: The share of the probes that was lost,
                                or of the expected rate that was reached
                              type: integer
                            expected:
                              description: The bits a second that NICs like it move
                              type: integer
                          description: The entry of spec.probes.bandwidthFaults that
                            the node has accepted
                    qos:
                      description: Which traffic is lossless
                      type: string
                      maxLength: 320
                    arpFlux:
                      description: Another of the node's NICs may answer ARP for its
                        address
                      type: boolean
                x-kubernetes-map-type: atomic
              podNics:
                description: The pods' own addresses that are probed, each named DEVICE@pod,
                  with the fields of nics
                type: object
                maxProperties: 256
                additionalProperties:
                  type: object
                  properties:
                    rdmaDevice:
                      type: string
                      maxLength: 64
                    rail:
                      description: Absent for a front-end NIC
                      type: string
                      maxLength: 64
                    neighbour:
                      description: The switch port at the far end of its cable
                      type: object
                      properties:
                        id:
                          type: string
                          maxLength: 64
                        name:
                          type: string
                          maxLength: 64
                        port:
                          type: string
                          maxLength: 64
                        uplinks:
                          type: array
                          maxItems: 8
                          items:
                            type: string
                            maxLength: 64
                    down:
                      type: boolean
                    network:
                      description: Its IP subnet, or its InfiniBand subnet and partition
                      type: string
                      maxLength: 64
                    address:
                      description: Where its prober answers
                      type: string
                      maxLength: 80
                    unprobed:
                      description: Why it has no address
                      type: string
                      maxLength: 320
                    paths:
                      description: 'For each peer: ok, small, lossy, partial, lost,
                        never or idle'
                      type: object
                      maxProperties: 16
                      additionalProperties:
                        type: string
                        maxLength: 16
                    episode:
                      description: Names the present spell in which no peer has answered
                      type: string
                      maxLength: 32
                    verdict:
                      description: The episode whose verdict the node has accepted
                      type: string
                      maxLength: 32
                    lossEpisode:
                      description: Names the present spell in which most paths lose
                        probes
                      type: string
                      maxLength: 32
                    lostFlows:
                      description: For each peer whose path is partial, the flow labels
                        that it loses
                      type: object
                      maxProperties: 16
                      additionalProperties:
                        type: array
                        maxItems: 16
                        items:
                          type: integer
                    tolerates:
                      description: The reasons of probes that its group accepts
                      type: array
                      maxItems: 8
                      items:
                        type: string
                        maxLength: 64
                    bandwidth:
                      description: Its latest bandwidth tests
                      type: object
                      properties:
                        model:
                          description: Only NICs with the same text are compared
                          type: string
                          maxLength: 64
                        boot:
                          type: string
                          maxLength: 64
                        changed:
                          description: The Unix time of the last boot or link change
                          type: integer
                        busy:
                          description: Why it cannot be tested now
                          type: string
                          maxLength: 320
                        results:
                          description: The newest comes first. Rates are in bits a
                            second
                          type: array
                          maxItems: 8
                          items:
                            type: object
                            properties:
                              test:
                                type: string
                                maxLength: 64
                              peer:
                                type: string
                                maxLength: 320
                              at:
                                description: A Unix time
                                type: integer
                              sent:
                                type: integer
                              received:
                                type: integer
                              starved:
                                description: A host was short of CPU, so the rates
                                  may be too low
                                type: boolean
                              problem:
                                description: Why nothing was measured
                                type: string
                                maxLength: 320
                        fault:
                          type: object
                          properties:
                            episode:
                              type: string
                              maxLength: 32
                            witnesses:
                              type: array
                              maxItems: 4
                              items:
                                type: string
                                maxLength: 320
                            withhold:
                              type: boolean
                            reason:
                              description: Unreachable, which is the default, PacketLoss
                                or LowBandwidth
                              type: string
                              maxLength: 64
                            host:
                              description: The IP address or LID that was probed
                              type: string
                              maxLength: 64
                            percent:
                              description: The share of the probes that was lost,
                                or of the expected rate that was reached
                              type: integer
                            expected:
                              description: The bits a second that NICs like it move
                              type: integer
                          description: The entry of spec.probes.bandwidthFaults that
                            the node has accepted
                    qos:
                      description: Which traffic is lossless
                      type: string
                      maxLength: 320
                    arpFlux:
                      description: Another of the node's NICs may answer ARP for its
                        address
                      type: boolean
                x-kubernetes-map-type: atomic
              inspections:
                description: The answers to spec.inspections, by request
                type: object
                maxProperties: 8
                additionalProperties:
                  type: object
                  properties:
                    version:
                      description: The format of this entry
                      type: integer
                    problem:
                      description: Why no pod was inspected
                      type: string
                      maxLength: 320
                    pods:
                      description: Each pod, by UID
                      type: object
                      maxProperties: 128
                      additionalProperties:
                        type: object
                        properties:
                          problem:
                            type: string
                            maxLength: 320
                          nics:
                            description: The devices that it holds, by name
                            type: object
                            maxProperties: 128
                            additionalProperties:
                              type: object
                              properties:
                                nic:
                                  description: The physical function's key in status.nics
                                  type: string
                                  maxLength: 320
                                rdmaDevice:
                                  type: string
                                  maxLength: 64
                                driver:
                                  type: string
                                  maxLength: 64
                                rail:
                                  type: string
                                  maxLength: 64
                                network:
                                  description: The pod's IP subnet, or its InfiniBand
                                    subnet and partition
                                  type: string
                                  maxLength: 64
                                onlyHolder:
                                  type: boolean
                                queuePairs:
                                  description: The connected queue pairs of processes
                                  type: array
                                  maxItems: 1024
                                  items:
                                    type: object
                                    properties:
                                      number:
                                        type: integer
                                      peer:
                                        description: The number of the other end
                                        type: integer
                                      state:
                                        type: string
                                        maxLength: 16
                                      sent:
                                        description: It sent between two dumps, about
                                          1 s apart
                                        type: boolean
                                      received:
                                        description: It received between them
                                        type: boolean
                                omitted:
                                  description: How many more queue pairs there are
                                  type: integer
                                attributed:
                                  description: The queue pairs are known to be this
                                    pod's
                                  type: boolean
                                opened:
                                  description: A process of the pod has the device
                                    open
                                  type: boolean
                                memoryRegions:
                                  description: A process has registered memory with
                                    the device
                                  type: boolean
                                stopped:
                                  description: A process of the pod that has the device
                                    open is stopped
                                  type: boolean
                                problem:
                                  description: What could not be read
                                  type: string
                                  maxLength: 320
                x-kubernetes-map-type: atomic
              surveys:
                description: The results of inquiries and checks, by name, device
                  and peer
                type: object
                maxProperties: 80
                additionalProperties:
                  type: object
                  maxProperties: 256
                  additionalProperties:
                    type: object
                    maxProperties: 16
                    additionalProperties:
                      type: object
                      properties:
                        sent:
                          type: integer
                        small:
                          type: integer
                        full:
                          type: integer
                        microseconds:
                          type: integer
                x-kubernetes-map-type: atomic
---
# Source: rdma-dra/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rdma-dra-controller
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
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
  # For a pod that cannot start, and for one that has asked to be evicted when its NIC fails.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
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
# Source: rdma-dra/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rdma-dra-node
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
rules:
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
  # To lower its extended resources at once, and to remove one that a device plugin left behind.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
# Source: rdma-dra/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rdma-dra-controller
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rdma-dra-controller}
subjects:
  - {kind: ServiceAccount, name: rdma-dra-controller, namespace: kube-system}
---
# Source: rdma-dra/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rdma-dra-node
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rdma-dra-node}
subjects:
  - {kind: ServiceAccount, name: rdma-dra-node, namespace: kube-system}
---
# Source: rdma-dra/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rdma-dra-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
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
# Source: rdma-dra/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rdma-dra-node
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
rules:
  # To apply an edit of its config without waiting for the kubelet to update the volume.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: ["rdma-dra"]
    verbs: [list, watch]
---
# Source: rdma-dra/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rdma-dra-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rdma-dra-controller}
subjects:
  - {kind: ServiceAccount, name: rdma-dra-controller, namespace: kube-system}
---
# Source: rdma-dra/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rdma-dra-node
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rdma-dra-node}
subjects:
  - {kind: ServiceAccount, name: rdma-dra-node, namespace: kube-system}
---
# Source: rdma-dra/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rdma-dra-node
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rdma-dra
      app.kubernetes.io/instance: rdma-dra
      app.kubernetes.io/component: node
  updateStrategy:
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rdma-dra
        app.kubernetes.io/instance: rdma-dra
        app.kubernetes.io/version: "0.2.0"
        app.kubernetes.io/component: node
    spec:
      serviceAccountName: rdma-dra-node
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
        - name: agent
          image: "rdma-dra:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - node
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: RDMA_DRA_MODE, value: "both"}
            - {name: RDMA_DRA_HOST_ROOT, value: /host}
            - {name: RDMA_DRA_CONFIG, value: "/etc/rdma-dra/config.yaml"}
            - {name: RDMA_DRA_CONFIG_MAP, value: "kube-system/rdma-dra"}
            - {name: RDMA_DRA_KUBELET_DIR, value: "/var/lib/kubelet"}
            - {name: RDMA_DRA_NRI_SOCKET, value: "/var/run/nri/nri.sock"}
            - {name: RDMA_DRA_UNLIMITED_MEMLOCK, value: "true"}
            - {name: RDMA_DRA_PROBES, value: "enforce"}
            - {name: RDMA_DRA_SWITCH_QUERIES, value: "true"}
            - {name: RDMA_DRA_HTTP_ADDRESS, value: ":8080"}
            - {name: RDMA_DRA_LOG_LEVEL, value: info}
            - {name: RDMA_DRA_LOG_FORMAT, value: text}
          ports:
            - name: http
              containerPort: 8080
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
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 100m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true  # to enter the host's and pods' network namespaces
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/rdma-dra, readOnly: true}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: nri, mountPath: /var/run/nri, readOnly: true}
            - {name: netns, mountPath: /var/run/netns, readOnly: true, mountPropagation: HostToContainer}
            - {name: plugin, mountPath: "/var/lib/kubelet/plugins/rdma.dra.internal"}
            - {name: plugins-registry, mountPath: "/var/lib/kubelet/plugins_registry"}
            - {name: device-plugins, mountPath: "/var/lib/kubelet/device-plugins"}
            - {name: pod-resources, mountPath: "/var/lib/kubelet/pod-resources", readOnly: true}
            # A pod's directory is the proof that it still runs. Without propagation, this mount
            # would keep the volumes of ended pods busy.
            - {name: pods, mountPath: "/var/lib/kubelet/pods", readOnly: true, mountPropagation: HostToContainer}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: proc, mountPath: /host/proc, readOnly: true}
      volumes:
        - name: config
          configMap: {name: "rdma-dra"}
        - name: cdi
          hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}
        - name: nri  # its directory, because a restarted runtime makes the socket anew
          hostPath: {path: "/var/run/nri", type: DirectoryOrCreate}
        - name: netns
          hostPath: {path: /var/run/netns, type: DirectoryOrCreate}
        - name: plugin
          hostPath: {path: "/var/lib/kubelet/plugins/rdma.dra.internal", type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: plugins-registry
          hostPath: {path: "/var/lib/kubelet/plugins_registry", type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: pods
          hostPath: {path: "/var/lib/kubelet/pods", type: Directory}
        - name: sys
          hostPath: {path: /sys, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: proc
          hostPath: {path: /proc, type: Directory}
---
# Source: rdma-dra/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rdma-dra-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: rdma-dra
      app.kubernetes.io/instance: rdma-dra
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rdma-dra
        app.kubernetes.io/instance: rdma-dra
        app.kubernetes.io/version: "0.2.0"
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: rdma-dra-controller
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - effect: NoSchedule
        key: node-role.kubernetes.io/control-plane
        operator: Exists
      # A standby is of use only on another node than the leader's.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: rdma-dra
              app.kubernetes.io/instance: rdma-dra
              app.kubernetes.io/component: controller
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: "rdma-dra:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
          env:
            - {name: RDMA_DRA_CONFIG, value: "/etc/rdma-dra/config.yaml"}
            - {name: RDMA_DRA_GRACE_SECONDS, value: "30"}
            - {name: RDMA_DRA_EVICT_STUCK_PODS, value: "true"}
            - {name: RDMA_DRA_EVICT_ANNOTATED_PODS, value: "true"}
            - {name: RDMA_DRA_MAX_WITHHELD_PERCENT, value: "5"}
            - {name: RDMA_DRA_BANDWIDTH_INTERVAL_HOURS, value: "24"}
            - {name: RDMA_DRA_HTTP_ADDRESS, value: ":8080"}
            - {name: RDMA_DRA_LOG_LEVEL, value: info}
            - {name: RDMA_DRA_LOG_FORMAT, value: text}
          ports:
            - name: http
              containerPort: 8080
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
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 10m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/rdma-dra, readOnly: true}
      volumes:
        - name: config
          configMap: {name: "rdma-dra"}
---
# Source: rdma-dra/templates/deviceclasses.yaml
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  selectors:
    - cel:
        expression: device.driver == "rdma.dra.internal"
---
# Source: rdma-dra/templates/deviceclasses.yaml
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma-compute
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  selectors:
    - cel:
        expression: device.driver == "rdma.dra.internal" && device.attributes["rdma.dra.internal"].?role.orValue("") == "compute"
---
# Source: rdma-dra/templates/deviceclasses.yaml
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma-ib
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  selectors:
    - cel:
        expression: device.driver == "rdma.dra.internal" && device.attributes["rdma.dra.internal"].group == "ib"
---
# Source: rdma-dra/templates/deviceclasses.yaml
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma-roce
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  selectors:
    - cel:
        expression: device.driver == "rdma.dra.internal" && device.attributes["rdma.dra.internal"].group == "roce"
---
# Source: rdma-dra/templates/deviceclasses.yaml
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: rdma-other
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  selectors:
    - cel:
        expression: device.driver == "rdma.dra.internal" && device.attributes["rdma.dra.internal"].group == "other"
---
# Source: rdma-dra/templates/address-policy.yaml
# RBAC cannot tell our IPAddress objects from those of Services, or one node's from another's.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rdma-dra-addresses
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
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
      expression: request.userInfo.username in ["system:serviceaccount:kube-system:rdma-dra-node", "system:serviceaccount:kube-system:rdma-dra-controller"]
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
        request.userInfo.username == "system:serviceaccount:kube-system:rdma-dra-controller" ||
        (variables.target.spec.parentRef.resource == "nodes" &&
        variables.target.spec.parentRef.name == variables.node &&
        (size(variables.node) > 63 ||
        variables.target.metadata.?labels[?"rdma.dra.internal/node"].orValue("") == variables.node))
      messageExpression: '"the agent on " + variables.node + " may write only the addresses of that node"'
---
# Source: rdma-dra/templates/address-policy.yaml
# A Service is refused an address that any IPAddress object has.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rdma-dra-service-addresses
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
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
      expression: request.userInfo.username in ["system:serviceaccount:kube-system:rdma-dra-node", "system:serviceaccount:kube-system:rdma-dra-controller"]
  validations:
    - expression: '!params.spec.cidrs.exists(each, cidr(each).containsIP(string(object.metadata.name)))'
      messageExpression: >-
        object.metadata.name + " is for Services (ServiceCIDR " + params.metadata.name +
        "): give the group's network another subnet"
---
# Source: rdma-dra/templates/controller-policy.yaml
# RBAC cannot confine a patch to some fields of an object.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rdma-dra-controller
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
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
      expression: request.userInfo.username == "system:serviceaccount:kube-system:rdma-dra-controller"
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
# Source: rdma-dra/templates/node-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rdma-dra-node
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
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
      expression: request.userInfo.username == "system:serviceaccount:kube-system:rdma-dra-node"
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
# Source: rdma-dra/templates/address-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rdma-dra-addresses
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: rdma-dra-addresses
  validationActions: [Deny]
---
# Source: rdma-dra/templates/address-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rdma-dra-service-addresses
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: rdma-dra-service-addresses
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
# Source: rdma-dra/templates/controller-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rdma-dra-controller
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: rdma-dra-controller
  validationActions: [Deny]
---
# Source: rdma-dra/templates/node-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rdma-dra-node
  labels:
    app.kubernetes.io/name: rdma-dra
    app.kubernetes.io/instance: rdma-dra
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: rdma-dra-node
  validationActions: [Deny]
