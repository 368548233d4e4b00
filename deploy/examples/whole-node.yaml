# Every GPU and every compute NIC of a node, on any machine. NCCL pairs them itself.
# Where the cluster drops device taints, All takes the NICs that are left. To wait for a node on
# which none has failed, write `count: 8` in its place. Kueue refuses All, and needs a count too.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole-node
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            allocationMode: All
        - name: nics
          exactly:
            deviceClassName: rdma-compute
            allocationMode: All
---
apiVersion: v1
kind: Pod
metadata:
  name: whole-node
spec:
  resourceClaims:
    - name: rdma
      resourceClaimTemplateName: whole-node
  containers:
    - name: main
      image: debian:trixie-slim
      command: [sh, -c, "ls /dev/infiniband; env | grep -e RDMA_DEVICE -e NCCL; sleep infinity"]
      resources:
        claims:
          - name: rdma
