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
---
apiVersion: batch/v1
kind: Job
metadata:
  name: one-block
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A pod whose NIC fails before it starts is evicted. This replaces it, and counts no failure.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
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
