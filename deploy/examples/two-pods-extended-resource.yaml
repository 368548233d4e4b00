# two-pods.yaml, with `nvidia.com/rdma0` in place of a claim. Use the commands at the top of that file.
#
# An extended resource cannot name a rail. Idle nodes give out the same one.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Pod
    metadata: {name: rdma-server, labels: {app: two-pods}}
    spec: &spec
      terminationGracePeriodSeconds: 1
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: two-pods}}
      containers:
        - name: main
          image: debian:trixie-slim
          resources: {limits: {nvidia.com/rdma0: 1}}
          readinessProbe: {exec: {command: [test, -s, /tmp/address]}, periodSeconds: 3, timeoutSeconds: 10}
          command:
            - sh
            - -ec
            - |
              command -v rping || { apt-get update && apt-get install -y rdmacm-utils ibverbs-providers iproute2; }
              address=$(ip -brief address show scope global | awk '$1 !~ /^eth0/ {print $3; exit}' | cut -d/ -f1)
              [ "$address" ] || { echo "This pod has no address on its NIC: see its Events."; exit 1; }
              echo "$address" >/tmp/address
              while :; do rping -s -a "$address" || sleep 1; done
  - apiVersion: v1
    kind: Pod
    metadata: {name: rdma-client, labels: {app: two-pods}}
    spec: *spec
