# Kueue admits this JobSet only when one block has room for all of it. It needs Kueue with the
# v1beta2 API, and JobSet. Kueue counts a node's room by its allocatable, so the pods ask by
# extended resource.
#
# Kueue pins a restarted pod to its old node, which is then a NIC short. Set
# waitForPodsReady.recoveryTimeout in Kueue's config, so that it places the JobSet anew.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata:
  name: rdma
spec:
  levels:
    - nodeLabel: rdma.dra.internal/fabric
    - nodeLabel: rdma.dra.internal/block
    - nodeLabel: kubernetes.io/hostname
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: rdma
spec:
  topologyName: rdma
  nodeLabels:
    kubernetes.io/os: linux
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: training
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [nvidia.com/gpu, nvidia.com/ib0]
      flavors:
        - name: rdma
          resources:
            - {name: nvidia.com/gpu, nominalQuota: 1024}
            - {name: nvidia.com/ib0, nominalQuota: 1024}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: training
spec:
  clusterQueue: training
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: one-block
  labels:
    kueue.x-k8s.io/queue-name: training
spec:
  # An eviction fails its Job with the reason PodFailurePolicy. That restarts every Job of the set,
  # and uses none of maxRestarts.
  failurePolicy:
    maxRestarts: 3
    rules:
      - name: evicted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: workers
      template:
        spec:
          completions: 16
          parallelism: 16
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
          template:
            metadata:
              annotations:
                kueue.x-k8s.io/podset-required-topology: rdma.dra.internal/block
                rdma.dra.internal/evict-after: 10s
            spec:
              terminationGracePeriodSeconds: 5
              restartPolicy: Never
              containers:
                - name: main
                  image: debian:trixie-slim
                  command: [sh, -c, "ls /dev/infiniband; sleep 600"]
                  resources:
                    limits: {nvidia.com/gpu: 8, nvidia.com/ib0: 8}
