# One RDMA NIC of any kind. `kubectl logs one-nic` shows what the container got.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-nic
spec:
  spec:
    devices:
      requests:
        - name: nic
          exactly:
            deviceClassName: rdma-compute  # or rdma-ib, or rdma-roce
---
apiVersion: v1
kind: Pod
metadata:
  name: one-nic
spec:
  resourceClaims:
    - name: rdma
      resourceClaimTemplateName: one-nic
  containers:
    - name: main
      image: debian:trixie-slim
      command: [sh, -c, "ls /dev/infiniband; env | grep -e RDMA_DEVICE -e NCCL; sleep infinity"]
      resources:
        claims:
          - name: rdma
