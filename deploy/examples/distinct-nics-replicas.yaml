# Shares of two different NICs, from a group with `shares` above 1, on a cluster where the gate
# DRAConsumableCapacity is off. A NIC has one replica of each number, so two replicas with the same
# number are of different NICs.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: distinct-nics-replicas
spec:
  spec:
    devices:
      requests:
        - name: nics
          exactly:
            deviceClassName: rdma-compute
            count: 2
      constraints:
        - matchAttribute: rdma.dra.internal/replica
---
apiVersion: v1
kind: Pod
metadata:
  name: distinct-nics-replicas
spec:
  resourceClaims:
    - name: rdma
      resourceClaimTemplateName: distinct-nics-replicas
  containers:
    - name: main
      image: debian:trixie-slim
      command: [sh, -c, "ls /dev/infiniband; env | grep -e RDMA_DEVICE -e NCCL; sleep infinity"]
      resources:
        claims:
          - name: rdma
