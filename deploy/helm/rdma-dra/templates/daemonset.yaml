{{- $kubelet := clean .Values.kubeletDir }}
{{- $makesVfs := .Values.node.writableSysfs }}
{{- range .Values.config.groups }}
{{- $makesVfs = or $makesVfs .vfs }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "rdma-dra.name" . }}-node
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rdma-dra.selector" . | nindent 6 }}
      app.kubernetes.io/component: node
  {{- with .Values.node.updateStrategy }}
  updateStrategy: {{- eq .type "OnDelete" | ternary (pick . "type") . | toYaml | nindent 4 }}
  {{- end }}
  template:
    metadata:
      labels: {{- include "rdma-dra.labels" . | nindent 8 }}
        app.kubernetes.io/component: node
      {{- with .Values.node.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- /* No hostNetwork: two agents could not share a port during a rolling update. */}}
      serviceAccountName: {{ include "rdma-dra.name" . }}-node
      {{- if .Values.node.hostPID }}
      hostPID: true
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "rdma-dra.placement" .Values.node | trim | nindent 6 }}
      {{- if .Values.simulate }}
      initContainers:
        - name: sample-host
          {{- include "rdma-dra.image" . | nindent 10 }}
          args: [demo, --sample-host=/host{{ if kindIs "string" .Values.simulate }}, --sample={{ .Values.simulate }}{{ end }}]
          volumeMounts:
            - {name: sample-host, mountPath: /host}
      {{- end }}
      containers:
        - name: agent
          {{- include "rdma-dra.image" . | nindent 10 }}
          args: {{- prepend .Values.node.extraArgs "node" | toYaml | nindent 12 }}
          {{- /* As variables, so that `kubectl exec ... rdma-dra doctor` has the same settings. */}}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: RDMA_DRA_MODE, value: {{ .Values.mode | quote }}}
            - {name: RDMA_DRA_HOST_ROOT, value: /host}
            - {name: RDMA_DRA_CONFIG, value: {{ printf "/etc/rdma-dra/%s" (.Values.existingConfigMap.name | empty | ternary "config.yaml" .Values.existingConfigMap.key) | quote }}}
            - {name: RDMA_DRA_CONFIG_MAP, value: {{ printf "%s/%s" .Release.Namespace (include "rdma-dra.configMap" .) | quote }}}
            - {name: RDMA_DRA_KUBELET_DIR, value: {{ quote $kubelet }}}
            - {name: RDMA_DRA_NRI_SOCKET, value: {{ printf "/var/run/nri/%s" (base .Values.nri.socket) | quote }}}
            - {name: RDMA_DRA_UNLIMITED_MEMLOCK, value: "{{ .Values.nri.unlimitedMemlock }}"}
            - {name: RDMA_DRA_PROBES, value: {{ include "rdma-dra.probeMode" . | quote }}}
            - {name: RDMA_DRA_SWITCH_QUERIES, value: "{{ ne (toString .Values.probes.switchQueries) "false" }}"}
            - {name: RDMA_DRA_HTTP_ADDRESS, value: ":{{ .Values.metrics.port }}"}
            - {name: RDMA_DRA_LOG_LEVEL, value: {{ .Values.log.level }}}
            - {name: RDMA_DRA_LOG_FORMAT, value: {{ .Values.log.format }}}
          {{- include "rdma-dra.probes" . | nindent 10 }}
          resources: {{- toYaml .Values.node.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true  # to enter the host's and pods' network namespaces
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/rdma-dra, readOnly: true}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: nri, mountPath: /var/run/nri, readOnly: true}
            - {name: netns, mountPath: /var/run/netns, readOnly: true, mountPropagation: HostToContainer}
            - {name: plugin, mountPath: {{ printf "%s/plugins/rdma.dra.internal" $kubelet | quote }}}
            - {name: plugins-registry, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
            - {name: device-plugins, mountPath: {{ printf "%s/device-plugins" $kubelet | quote }}}
            - {name: pod-resources, mountPath: {{ printf "%s/pod-resources" $kubelet | quote }}, readOnly: true}
            # A pod's directory is the proof that it still runs. Without propagation, this mount
            # would keep the volumes of ended pods busy.
            - {name: pods, mountPath: {{ printf "%s/pods" $kubelet | quote }}, readOnly: true, mountPropagation: HostToContainer}
            {{- if .Values.simulate }}
            - {name: sample-host, mountPath: /host}
            {{- else }}
            - {name: sys, mountPath: /host/sys, readOnly: {{ not $makesVfs }}}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: proc, mountPath: /host/proc, readOnly: true}
            {{- end }}
            {{- with .Values.node.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- with .Values.node.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        - name: config
          configMap: {name: {{ include "rdma-dra.configMap" . | quote }}}
        - name: cdi
          hostPath: {path: {{ quote .Values.cdiDir }}, type: DirectoryOrCreate}
        - name: nri  # its directory, because a restarted runtime makes the socket anew
          hostPath: {path: {{ dir .Values.nri.socket | quote }}, type: DirectoryOrCreate}
        - name: netns
          hostPath: {path: /var/run/netns, type: DirectoryOrCreate}
        - name: plugin
          hostPath: {path: {{ printf "%s/plugins/rdma.dra.internal" $kubelet | quote }}, type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: {{ quote .Values.devicePluginDir }}, type: Directory}
        {{- range list "plugins_registry" "pod-resources" "pods" }}
        - name: {{ replace "_" "-" . }}
          hostPath: {path: {{ printf "%s/%s" $kubelet . | quote }}, type: Directory}
        {{- end }}
        {{- if .Values.simulate }}
        - name: sample-host
          emptyDir: {}
        {{- else }}
        {{- range list "sys" "dev" "proc" }}
        - name: {{ . }}
          hostPath: {path: /{{ . }}, type: Directory}
        {{- end }}
        {{- end }}
