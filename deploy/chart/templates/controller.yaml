{{- if not .Values.masqueradeOnly }}
{{- $controller := .Values.controller }}
{{- /* `helm upgrade --reuse-values` brings none of the newer values. */}}
{{- $port := dig "port" 9744 $controller }}
# The controller gives addresses to claims. Pods in a node's podCIDRs do not need it.
apiVersion: apps/v1
kind: Deployment
{{ include "berth.namespacedMetadata" (list "berth-controller" (include "berth.namespace" .)) }}
spec:
  # More replicas wait as stand-bys.
  replicas: {{ $controller.replicas }}
  # It listens on its node, so the old pod must make way for the new one.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: berth-controller
  template:
    {{- include "berth.pod" (dict "name" "berth-controller" "pod" $controller "root" .) | nindent 4 }}
      serviceAccountName: berth-controller
      # It must run before the pod network does, and before a cloud provider that needs that network.
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: berth.dev/full, operator: Exists}
        - {key: berth.dev/agent-down, operator: Exists}
        {{- with $controller.tolerations }}{{ toYaml . | nindent 8 }}{{ end }}
      containers:
        - name: controller
          {{- include "berth.image" . | nindent 10 }}
          command: [berth, controller]
          {{- with $controller.args }}
          args: {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            - {name: BERTH_TAINT_FULL_NODES, value: {{ quote $controller.taintFullNodes }}}
            - {name: BERTH_TAINT_DOWN_AGENTS, value: {{ dig "taintDownAgents" true $controller | quote }}}
            {{- if $port }}
            - {name: BERTH_LISTEN, value: "{{ .Values.metrics.enabled | ternary "[]" "127.0.0.1" }}:{{ $port }}"}
            {{- end }}
            {{- with include "berth.apiServer" . }}{{ nindent 12 . }}{{ end }}
            {{- with $controller.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- if $port }}
          ports:
            - {name: metrics, containerPort: {{ $port }}}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $port }}, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $port }}, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 3
          {{- end }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources: {{- toYaml $controller.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
