# A job whose pods share their leaf switches, so that no traffic of theirs crosses a spine.
# The first pod chooses the block, whether or not the rest fit there. kueue/ looks before it chooses.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-block
spec:
  spec:
    devices:
      requests:
        - name: nics
          exactly:
            deviceClassName: rdma-compute
            allocationMode: All
            # Where a port has VFs or shares, this takes its first.
            selectors:
              - cel:
                  expression: device.attributes["rdma.dra.internal"].?replica.orValue(0) == 0
---
apiVersion: batch/v1
kind: Job
metadata:
  name: one-block
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # With a limit for each index, the wait before a restart does not double with each rank.
  backoffLimitPerIndex: 2
  maxFailedIndexes: 0
  # An evicted rank is replaced once it has ended, and counts as no failure.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      annotations:
        # When one rank's NIC has failed for this long, every rank is evicted.
        rdma.dra.internal/evict-after: 10s
    spec:
      terminationGracePeriodSeconds: 5
      restartPolicy: Never
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: rdma.dra.internal/block
              labelSelector:
                matchLabels:
                  batch.kubernetes.io/job-name: one-block
      resourceClaims:
        - name: rdma
          resourceClaimTemplateName: one-block
      containers:
        - name: main
          image: debian:trixie-slim
          command: [sh, -c, "ls /dev/infiniband; sleep 600"]
          resources:
            claims:
              - name: rdma
