# A GPU and a NIC below the same PCIe root, for GPUDirect RDMA. It needs a GPU DRA driver that
# publishes resource.kubernetes.io/pcieRoot, as NVIDIA's does. Where no GPU shares a root with a
# NIC, as on GB200 and Azure, use whole-node.yaml or gpu-and-nic-by-address.yaml.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-and-nic
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
        - name: nic
          exactly:
            deviceClassName: rdma-compute
      constraints:
        - requests: [gpu, nic]
          matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-and-nic
spec:
  resourceClaims:
    - name: rdma
      resourceClaimTemplateName: gpu-and-nic
  containers:
    - name: main
      image: debian:trixie-slim
      command: [sh, -c, "ls /dev/infiniband; env | grep -e RDMA_DEVICE -e NCCL; sleep infinity"]
      resources:
        claims:
          - name: rdma
