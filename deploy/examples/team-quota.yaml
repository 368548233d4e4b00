# A team may hold 8 InfiniBand NICs, and nothing else. Apply it in the team's namespace, where
# claims must then name rdma-ib. With deviceClasses.extendedResourceNames, use
# team-quota-one-allocator.yaml instead.
#
# Kubernetes counts each class and each extended resource apart, so every other way to a NIC is 0.
# These are the chart's default groups: give each group and resourceName of your config a line.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: rdma
spec:
  hard:
    rdma-ib.deviceclass.resource.k8s.io/devices: 8
    rdma.deviceclass.resource.k8s.io/devices: 0
    rdma-compute.deviceclass.resource.k8s.io/devices: 0
    rdma-roce.deviceclass.resource.k8s.io/devices: 0
    rdma-other.deviceclass.resource.k8s.io/devices: 0
    requests.nvidia.com/ib0: 0
    requests.nvidia.com/rdma0: 0
