# One RoCE NIC, asked for as an extended resource. nvidia.com/ib0 gives an InfiniBand one.
apiVersion: v1
kind: Pod
metadata:
  name: extended-resource
spec:
  containers:
    - name: main
      image: debian:trixie-slim
      command: [sh, -c, "ls /dev/infiniband; env | grep -e RDMA_DEVICE -e NCCL; sleep infinity"]
      resources:
        limits:
          nvidia.com/rdma0: 1
