# One GPU and its own NIC, where the two share no PCIe root: GB200, GB300 and Azure. Both requests
# name the GPU's PCI address, here the second of a GB200. `rdma-dra devices` lists a node's.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-and-nic-by-address
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes["resource.kubernetes.io"].?pciBusID.orValue("") == "0009:06:00.0"
        - name: nic
          exactly:
            deviceClassName: rdma-compute
            selectors:
              - cel:
                  expression: device.attributes["rdma.dra.internal"].nearestGPU == "0009:06:00.0"
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-and-nic-by-address
spec:
  resourceClaims:
    - name: rdma
      resourceClaimTemplateName: gpu-and-nic-by-address
  containers:
    - name: main
      image: debian:trixie-slim
      command: [sh, -c, "ls /dev/infiniband; env | grep -e RDMA_DEVICE -e NCCL; sleep infinity"]
      resources:
        claims:
          - name: rdma
