# Every GPU of a node, and one device of each rail, on any machine. NCCL pairs them itself.
# Where the cluster drops device taints, All takes the NICs that are left. To wait for a node on
# which none has failed, write `count: 8` in its place. Kueue refuses All: see kueue/.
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
            # Where a port has VFs or shares, this takes its first. If an extended resource holds
            # that one, All leaves the rail out, and `count: 8` waits for it.
            selectors:
              - cel:
                  expression: device.attributes["rdma.dra.internal"].?replica.orValue(0) == 0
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
