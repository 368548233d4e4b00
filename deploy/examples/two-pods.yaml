# Real RDMA traffic between two pods on one rail, on two nodes if there are two.
#
#   kubectl apply -f two-pods.yaml
#   kubectl wait --for=condition=Ready --timeout=5m pod/rdma-server pod/rdma-client
#   kubectl exec rdma-client -- rping -c -v -C 3 -a "$(kubectl exec rdma-server -- cat /tmp/address)"
#
# The pods install rping as they start. Without internet access, name an image that has it and `ip`.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: first-rail
spec:
  spec:
    devices:
      requests:
        - name: nic
          exactly:
            deviceClassName: rdma-compute
            selectors:
              - cel:
                  expression: device.attributes["rdma.dra.internal"].?rail.orValue(0) == 0
      config:
        - opaque:
            driver: rdma.dra.internal
            parameters:
              {apiVersion: rdma.dra.internal/v1alpha1, kind: RdmaConfig, interfaceName: rail}
---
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
      resourceClaims:
        - {name: rdma, resourceClaimTemplateName: first-rail}
      containers:
        - name: main
          image: debian:trixie-slim
          resources: {claims: [{name: rdma}]}
          readinessProbe: {exec: {command: [test, -s, /tmp/address]}, periodSeconds: 3, timeoutSeconds: 10}
          command:
            - sh
            - -ec
            - |
              command -v rping || { apt-get update && apt-get install -y rdmacm-utils ibverbs-providers iproute2; }
              address=$(ip -brief address show dev rail scope global | awk '{print $3}' | cut -d/ -f1)
              [ "$address" ] || { echo "This pod has no address on its NIC: see its Events."; exit 1; }
              echo "$address" >/tmp/address
              while :; do rping -s -a "$address" || sleep 1; done
  - apiVersion: v1
    kind: Pod
    metadata: {name: rdma-client, labels: {app: two-pods}}
    spec: *spec
