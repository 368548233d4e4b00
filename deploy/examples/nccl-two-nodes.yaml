# An NCCL all-reduce between two nodes, each with a GPU and the NIC below the same PCIe root.
# It needs a GPU DRA driver that publishes resource.kubernetes.io/pcieRoot, as NVIDIA's does.
#
#   kubectl logs job/nccl    # look for "NET/IB : Using [0]mlx5_", then "all-reduce is right"
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: nccl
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
            # Each rank chooses alone, so without this two ranks could end up on different rails.
            # A rank whose NIC on this rail has failed goes to another node.
            selectors:
              - cel:
                  expression: device.attributes["rdma.dra.internal"].rail == 0
      constraints:
        - requests: [gpu, nic]
          matchAttribute: resource.kubernetes.io/pcieRoot
---
# Gives rank 0 the name nccl-0.nccl. The ranks meet over the pod network, then use the NIC.
apiVersion: v1
kind: Service
metadata:
  name: nccl
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: nccl
---
apiVersion: batch/v1
kind: Job
metadata:
  name: nccl
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  # With a limit for each index, the wait before a restart does not double with each rank.
  backoffLimitPerIndex: 0
  # An evicted rank is replaced once it has ended, and counts as no failure.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      annotations:
        # When one rank's NIC has failed for this long, every rank is evicted.
        rdma.dra.internal/evict-after: 10s
    spec:
      terminationGracePeriodSeconds: 5
      subdomain: nccl
      restartPolicy: Never
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  batch.kubernetes.io/job-name: nccl
      resourceClaims:
        - name: gpu-and-nic
          resourceClaimTemplateName: nccl
      containers:
        - name: rank
          image: registry.example.com/pytorch  # any image with PyTorch, NCCL and rdma-core
          # There is no NCCL_IB_HCA here, and no IPC_LOCK: the driver sets the list and the limit.
          env:
            - {name: MASTER_ADDR, value: nccl-0.nccl}
            - {name: MASTER_PORT, value: "29500"}
            - {name: NCCL_SOCKET_IFNAME, value: eth0}
            - {name: NCCL_NET, value: IB}  # fail, where the default would fall back to TCP
            - {name: NCCL_DEBUG, value: INFO}
          command:
            - python
            - -c
            - |
              import os, torch, torch.distributed as dist
              rank = int(os.environ["JOB_COMPLETION_INDEX"])
              dist.init_process_group("nccl", rank=rank, world_size=2)
              data = torch.full((1 << 26,), rank + 1.0, device="cuda")
              dist.all_reduce(data)
              assert bool((data == 3).all())
              print("all-reduce is right, over", os.environ.get("NCCL_IB_HCA"))
              dist.destroy_process_group()
          resources:
            claims:
              - name: gpu-and-nic
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
