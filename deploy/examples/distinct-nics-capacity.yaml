# Shares of two different NICs, from a group with `shares` above 1, on a cluster where the gate
# DRAConsumableCapacity is on (the default from 1.36). Without the constraint both could be of one.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: distinct-nics-capacity
spec:
  spec:
    devices:
      requests:
        - name: first
          exactly:
            deviceClassName: rdma-compute
        - name: second
          exactly:
            deviceClassName: rdma-compute
      constraints:
        - distinctAttribute: rdma.dra.internal/rdmaDevice
---
apiVersion: v1
kind: Pod
metadata:
  name: distinct-nics-capacity
spec:
  resourceClaims:
    - name: rdma
      resourceClaimTemplateName: distinct-nics-capacity
  containers:
    - name: main
      image: debian:trixie-slim
      command: [sh, -c, "ls /dev/infiniband; env | grep -e RDMA_DEVICE -e NCCL; sleep infinity"]
      resources:
        claims:
          - name: rdma
