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
