{{- if .Values.metrics.podMonitor.enabled }}
{{- if not .Values.metrics.enabled }}{{ fail "metrics.podMonitor.enabled needs metrics.enabled" }}{{ end }}
{{- $name := include "berth.agentName" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "berth.metadata" $name }}
    {{- with .Values.metrics.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  namespace: {{ include "berth.namespace" . | toYaml }}
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [{{ $name }}, berth-controller]}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.metrics.podMonitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
