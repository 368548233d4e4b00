# An InfiniBand NIC of at least 400 Gb/s on the second socket. docs/attributes.md lists the rest.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: selector
spec:
  spec:
    devices:
      requests:
        - name: nic
          exactly:
            deviceClassName: rdma-compute
            selectors:
              - cel:
                  # numaNode is absent when unknown, and reading an absent attribute is an error.
                  expression: >-
                    device.attributes["rdma.dra.internal"].linkLayer == "InfiniBand" &&
                    device.attributes["rdma.dra.internal"].rateGbps >= 400 &&
                    device.attributes["resource.kubernetes.io"].?numaNode.orValue(-1) == 1
---
apiVersion: v1
kind: Pod
metadata:
  name: selector
spec:
  resourceClaims:
    - name: rdma
      resourceClaimTemplateName: selector
  containers:
    - name: main
      image: debian:trixie-slim
      command: [sh, -c, "ls /dev/infiniband; env | grep -e RDMA_DEVICE -e NCCL; sleep infinity"]
      resources:
        claims:
          - name: rdma
