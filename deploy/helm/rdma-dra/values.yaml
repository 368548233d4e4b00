image:
  # No image is published. Build deploy/Dockerfile, and push it to a registry of yours.
  repository: rdma-dra
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Which APIs the nodes serve: both, dra or device-plugin.
mode: both

# Renders the classes, controller and policies even for a cluster that does not list
# resource.k8s.io/v1. `helm template`, which asks no cluster, always renders them.
assumeDRA: false

# The kubelet's --root-dir.
kubeletDir: /var/lib/kubelet
# Where the kubelet has its device-plugin socket. This does not move with --root-dir.
devicePluginDir: /var/lib/kubelet/device-plugins
# Where the runtime reads CDI specs.
cdiDir: /var/run/cdi

# The runtime's Node Resource Interface, which docs/networking.md describes. It can be absent.
nri:
  socket: /var/run/nri/nri.sock
  unlimitedMemlock: true

# RDMA datagrams between the nodes' NICs, which docs/fabric.md describes.
probes:
  # enforce withholds a NIC that is unreachable, loses packets or is slow. report only tells of it,
  # in metrics, Events and `fabric`. "off" sends no probes.
  mode: enforce
  # Probes withhold at most this share of the cluster's compute NICs, and at least one.
  maxWithheldPercent: 5
  # How often to test each idle NIC's bandwidth, besides after a boot or a link change. With 0,
  # only `kubectl rdma check --bandwidth` tests it.
  bandwidthIntervalHours: 24
  # Asks each InfiniBand port's switch who it is. Set false on a fabric that an M_Key protects.
  switchQueries: true

# The NodeConfig, which docs/config.md describes. Agents apply an edit without a restart.
# Quote vendorID and deviceID here: Helm would read 0x15b3 as the number 5555.
# A group that names no `network` has {type: auto}, which docs/networking.md describes.
config:
  groups:
    - name: ib
      match: {linkLayer: [InfiniBand]}
      resourceName: nvidia.com/ib0
    - name: roce
      match: {linkLayer: [Ethernet]}
      resourceName: nvidia.com/rdma0
    - name: other

# A ConfigMap in the release's namespace to use in place of `config`, such as
# k8s-rdma-shared-dev-plugin's rdma-devices.
existingConfigMap:
  name: ""
  key: config.json

deviceClasses:
  # Makes the classes `rdma` and `rdma-compute`, and `rdma-<group>` for each group in `config`.
  create: true
  # false leaves out `rdma` and `rdma-compute`, so that each NIC has one class for a quota to name.
  catchAll: true
  # With mode: dra, serves each group's resourceName through its class, so that pods which ask in
  # resources.limits need no change. It needs the gate DRAExtendedResource (on from 1.36).
  extendedResourceNames: false

# Confines each node's agent to writing that node's objects, and the controller to its two labels.
admissionPolicy:
  create: true

# Runs the agents on a sample host, to try claims on a cluster with no RDMA. Its devices have the
# attribute `simulated`, and carry no traffic. Give true, or a name from docs/machines.md.
simulate: false

log:
  level: info
  format: text

metrics:
  port: 8080
  podMonitor:
    create: false  # it needs the Prometheus Operator
    interval: 30s
    labels: {}

node:
  # From docs/performance.md. The CPU request is far above the idle use, and there is no limit, so
  # that the agent answers NRI in time on a node whose jobs take every core.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 256Mi}
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  affinity: {}
  podAnnotations: {}
  extraArgs: []
  # Lets `kubectl rdma diagnose` tell whose each queue pair is on a NIC that several pods use.
  hostPID: false
  # Lets the agent make VFs. A group in `config` that has `vfs` does so too. Set it for a config in
  # existingConfigMap, or for as long as the agent is to remove the VFs that it made.
  writableSysfs: false
  # For a vendor's verbs provider, as docs/troubleshooting.md shows under RdmaProberFailing.
  extraVolumes: []
  extraVolumeMounts: []
  # The new agent starts beside the old one, so that the kubelet never sees the driver leave.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}

# It runs only where claims are served. No pod waits for it: without it there are fewer Events,
# no evictions, no fabric labels and no probes.
controller:
  create: true
  replicas: 1  # with more, one leads and the others stand by
  # How long a node or its agent may be gone before the devices that it holds turn not Ready.
  graceSeconds: 30
  # Evicts an owned pod that has not started and cannot start on its node, because its claim's NIC
  # has been dead, gone, cordoned or held for 60 s. Its owner then makes another.
  evictStuckPods: true
  # Evicts a running pod that has the annotation rdma.dra.internal/evict-after when its NIC fails.
  # Unless it is set, it follows evictStuckPods. With both off, the controller has no right to evict.
  # evictAnnotatedPods: true
  # From docs/performance.md. The request is for 1,000 nodes, and the limit allows 15,000.
  resources:
    requests: {cpu: 10m, memory: 128Mi}
    limits: {memory: 2Gi}
  priorityClassName: ""
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  affinity: {}
  podAnnotations: {}
  extraArgs: []
