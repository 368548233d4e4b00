# Four InfiniBand NICs, all on one NUMA node.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: several-nics
spec:
  spec:
    devices:
      requests:
        - name: nics
          exactly:
            deviceClassName: rdma-ib
            count: 4
      constraints:
        - matchAttribute: resource.kubernetes.io/numaNode
---
apiVersion: v1
kind: Pod
metadata:
  name: several-nics
spec:
  resourceClaims:
    - name: rdma
      resourceClaimTemplateName: several-nics
  containers:
    - name: main
      image: debian:trixie-slim
      command: [sh, -c, "ls /dev/infiniband; env | grep -e RDMA_DEVICE -e NCCL; sleep infinity"]
      resources:
        claims:
          - name: rdma
