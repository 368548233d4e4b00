# Disaggregated inference with SGLang: one node reads the prompt, and sends its KV cache over RDMA
# to another, which writes the answer. Each has a GPU and the NIC below the same PCIe root, which
# needs a GPU DRA driver that publishes resource.kubernetes.io/pcieRoot, as NVIDIA's does.
#
# No worker names a device, a GID index or a traffic class, and none is privileged: the driver sets
# Mooncake's and UCX's variables. Where rails do not reach each other, select one `rail` below.
#
#   kubectl port-forward deploy/router 8000    # then use the OpenAI API at localhost:8000
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: inference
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
kind: Service
metadata:
  name: prefill
spec:
  clusterIP: None  # The workers also reach each other on ports that they choose.
  selector: {app: inference, role: prefill}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  selector:
    matchLabels: {app: inference, role: prefill}
  strategy: {type: Recreate}  # A second pod would wait for a spare GPU and node.
  template:
    metadata:
      labels: {app: inference, role: prefill}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: inference}
      resourceClaims:
        - name: gpu-and-nic
          resourceClaimTemplateName: inference
      containers:
        - name: worker
          image: registry.example.com/sglang  # any image with SGLang, Mooncake and rdma-core
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=Qwen/Qwen3-0.6B
            - --host=$(POD_IP)
            - --port=30000
            - --disaggregation-mode=prefill
            - --disaggregation-transfer-backend=mooncake  # or nixl
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          readinessProbe:
            tcpSocket: {port: 30000}
          resources:
            claims:
              - name: gpu-and-nic
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: decode
spec:
  clusterIP: None  # The workers also reach each other on ports that they choose.
  selector: {app: inference, role: decode}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  selector:
    matchLabels: {app: inference, role: decode}
  strategy: {type: Recreate}  # A second pod would wait for a spare GPU and node.
  template:
    metadata:
      labels: {app: inference, role: decode}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: inference}
      resourceClaims:
        - name: gpu-and-nic
          resourceClaimTemplateName: inference
      containers:
        - name: worker
          image: registry.example.com/sglang  # any image with SGLang, Mooncake and rdma-core
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=Qwen/Qwen3-0.6B
            - --host=$(POD_IP)
            - --port=30000
            - --disaggregation-mode=decode
            - --disaggregation-transfer-backend=mooncake  # or nixl
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          readinessProbe:
            tcpSocket: {port: 30000}
          resources:
            claims:
              - name: gpu-and-nic
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  selector:
    matchLabels: {app: inference-router}
  template:
    metadata:
      labels: {app: inference-router}
    spec:
      containers:
        - name: router
          image: registry.example.com/sglang
          command: [python3, -m, sglang_router.launch_router]
          args:
            - --pd-disaggregation
            - --prefill=http://prefill:30000
            - --decode=http://decode:30000
            - --host=0.0.0.0
            - --port=8000
