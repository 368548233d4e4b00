{{- if and .Values.controller.create (include "rdma-dra.servesClaims" .) }}
{{- $name := printf "%s-controller" (include "rdma-dra.name" .) }}
{{- /* Unless it is set, evictAnnotatedPods follows evictStuckPods, whose false removes the right to evict. */}}
{{- $annotated := .Values.controller.evictAnnotatedPods }}
{{- if not (kindIs "bool" $annotated) }}
{{- $annotated = ne (toString .Values.controller.evictStuckPods) "false" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-dra.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {{- include "rdma-dra.selector" . | nindent 6 }}
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels: {{- include "rdma-dra.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
      {{- with .Values.controller.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- include "rdma-dra.placement" .Values.controller | trim | nindent 6 }}
      # A standby is of use only on another node than the leader's.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "rdma-dra.selector" . | nindent 14 }}
              app.kubernetes.io/component: controller
      securityContext:
        runAsNonRoot: true
        {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          {{- include "rdma-dra.image" . | nindent 10 }}
          args: {{- prepend .Values.controller.extraArgs "controller" | toYaml | nindent 12 }}
          env:
            - {name: RDMA_DRA_CONFIG, value: {{ printf "/etc/rdma-dra/%s" (.Values.existingConfigMap.name | empty | ternary "config.yaml" .Values.existingConfigMap.key) | quote }}}
            - {name: RDMA_DRA_GRACE_SECONDS, value: "{{ .Values.controller.graceSeconds }}"}
            - {name: RDMA_DRA_EVICT_STUCK_PODS, value: "{{ ne (toString .Values.controller.evictStuckPods) "false" }}"}
            - {name: RDMA_DRA_EVICT_ANNOTATED_PODS, value: "{{ $annotated }}"}
            - {name: RDMA_DRA_MAX_WITHHELD_PERCENT, value: "{{ .Values.probes.maxWithheldPercent }}"}
            {{- if hasKey .Values.probes "bandwidthIntervalHours" }}
            - {name: RDMA_DRA_BANDWIDTH_INTERVAL_HOURS, value: "{{ .Values.probes.bandwidthIntervalHours }}"}
            {{- end }}
            - {name: RDMA_DRA_HTTP_ADDRESS, value: ":{{ .Values.metrics.port }}"}
            - {name: RDMA_DRA_LOG_LEVEL, value: {{ .Values.log.level }}}
            - {name: RDMA_DRA_LOG_FORMAT, value: {{ .Values.log.format }}}
          {{- include "rdma-dra.probes" . | nindent 10 }}
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/rdma-dra, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "rdma-dra.configMap" . | quote }}}
{{- end }}
