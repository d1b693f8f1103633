{{- $name := include "berth.agentName" . }}
{{- $agent := .Values.agent }}
{{- $only := .Values.masqueradeOnly }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "berth.namespacedMetadata" (list $name (include "berth.namespace" .)) }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $name }}
  # A bad release stops at the first nodes. A node refuses a second agent, so there is no surge.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ $agent.maxUnavailable }}
      maxSurge: 0
  minReadySeconds: {{ $agent.minReadySeconds }}
  template:
    {{- include "berth.pod" (dict "name" $name "pod" $agent "root" .) | nindent 4 }}
      {{- if $only }}
      automountServiceAccountToken: false
      {{- else }}
      serviceAccountName: berth
      {{- end }}
      {{- $own := list (dict "key" "berth.dev/agent-down" "operator" "Exists") }}
      {{- $isCovered := or $only (has (dict "operator" "Exists") ($agent.tolerations | default list)) }}
      {{- with concat ($agent.tolerations | default list) (ternary list $own $isCovered) }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          {{- include "berth.image" . | nindent 10 }}
          command: [berth, agent]
          {{- if $only }}
          # ip-masq-agent's flags go here too, such as --enable-ipv6.
          args:
            - --masquerade-only
          {{- else }}
          args:
            - --cni-bin-dir=/opt/cni/bin
            - --cni-conf-dir=/etc/cni/net.d
          {{- end }}
            {{- range $agent.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: BERTH_NODE_NAME
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}
            - name: BERTH_LISTEN
              value: 127.0.0.1:{{ $agent.statusPort }}
            {{- if .Values.metrics.enabled }}
            # The node's address, or empty until a cloud provider sets one. With status.hostIP the pod would not start.
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}
            # The brackets suit an address of either family.
            - name: BERTH_METRICS_LISTEN
              value: "[$(NODE_ADDRESS)]:{{ .Values.metrics.port }}"
            {{- end }}
            {{- with include "berth.apiServer" . }}{{ nindent 12 . }}{{ end }}
            {{- with $agent.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- if .Values.metrics.enabled }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- end }}
          securityContext:
            {{- if $only }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
            {{- else }}
            # It enters pods' namespaces, loads eBPF programs and writes the node's network sysctls.
            privileged: true
            {{- end }}
            readOnlyRootFilesystem: true
          resources:
            {{- with $agent.resources }}{{ toYaml . | nindent 12 }}{{ else }}
            requests:
              cpu: {{ $only | ternary "10m" "50m" }}
              memory: {{ $only | ternary "16Mi" "64Mi" }}
            {{- if $only }}
            # Leaves room to load the longest allowed list of ranges.
            {{- else }}
            # The eBPF maps count towards this. There is no CPU limit, which would slow pod start-up.
            {{- end }}
            limits:
              memory: 256Mi
            {{- end }}
          startupProbe:
            httpGet: {host: 127.0.0.1, port: {{ $agent.statusPort }}, path: /healthz}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $agent.statusPort }}, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ $agent.statusPort }}, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 3
          terminationMessagePolicy: FallbackToLogsOnError
      {{- if $only }}
          volumeMounts:
            - {name: config, mountPath: /etc/config, readOnly: true}
            - {name: run, mountPath: /run/berth}
      volumes:
        - name: config
          configMap:
            name: ip-masq-agent
            optional: true
            items:
              - {key: config, path: ip-masq-agent}
        # Holds the socket that `berth status` uses.
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
      {{- else }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/berth}
            - {name: run, mountPath: /run/berth}
            # The runtime mounts each pod's namespace here after this container has started.
            - {name: netns, mountPath: /run/netns, mountPropagation: HostToContainer}
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
      volumes:
        - name: state
          hostPath: {path: /var/lib/berth, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/berth, type: DirectoryOrCreate}
        - name: netns
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cni-bin
          hostPath: {path: {{ quote .Values.cni.binDir }}, type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: {{ quote .Values.cni.confDir }}, type: DirectoryOrCreate}
      {{- end }}
