# team-quota.yaml for a chart with deviceClasses.extendedResourceNames=true. The team may hold 8
# InfiniBand NICs, by claim and by nvidia.com/ib0 together.
#
# Kubernetes can then charge each NIC both to its class and to that class's extended resource,
# whichever way the pod asked. So the two need the same number: a 0 for either would refuse all.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: rdma
spec:
  hard:
    rdma-ib.deviceclass.resource.k8s.io/devices: 8
    requests.nvidia.com/ib0: 8
    rdma.deviceclass.resource.k8s.io/devices: 0
    rdma-compute.deviceclass.resource.k8s.io/devices: 0
    rdma-roce.deviceclass.resource.k8s.io/devices: 0
    rdma-other.deviceclass.resource.k8s.io/devices: 0
    requests.nvidia.com/rdma0: 0
