{{- with .Values.masquerade.config }}
apiVersion: v1
kind: ConfigMap
{{ include "berth.systemMetadata" "ip-masq-agent" }}
data:
  config: | {{- toYaml . | nindent 4 }}
{{- end }}
