{{/* The metadata of a cluster-wide object, given its name. */}}
{{- define "berth.metadata" -}}
metadata:
  name: {{ . }}
  labels:
    app.kubernetes.io/name: {{ . }}
    app.kubernetes.io/part-of: berth
{{- end }}

{{/* Takes the name and the namespace. toYaml keeps a namespace such as `123` or `no` a string. */}}
{{- define "berth.namespacedMetadata" -}}
{{ include "berth.metadata" (first .) }}
  namespace: {{ last . | toYaml }}
{{- end }}

{{/* For the ConfigMap and the Roles. The Lease and the claims of node blocks are in kube-system too. */}}
{{- define "berth.systemMetadata" -}}
{{ include "berth.namespacedMetadata" (list . "kube-system") }}
{{- end }}

{{/* An account, and the bindings of the ClusterRole and the Role of the same name. Takes the name and the namespace. */}}
{{- define "berth.account" -}}
apiVersion: v1
kind: ServiceAccount
{{ include "berth.namespacedMetadata" . }}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include (eq $kind "Role" | ternary "berth.systemMetadata" "berth.metadata") (first $) }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ first $ }}
subjects:
  - kind: ServiceAccount
    name: {{ first $ }}
    namespace: {{ last $ | toYaml }}
{{- end }}
{{- end }}

{{- define "berth.image" -}}
{{- with .Values.image -}}
image: {{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{/* The start of a pod template. Takes `name`, `pod` (the agent's or the controller's values) and `root`. */}}
{{- define "berth.pod" -}}
metadata:
  labels:
    {{- merge (dict "app.kubernetes.io/name" .name "app.kubernetes.io/part-of" "berth") .pod.podLabels | toYaml | nindent 4 }}
  {{- with .pod.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  hostNetwork: true
  {{- with .pod.priorityClassName }}
  priorityClassName: {{ . }}
  {{- end }}
  terminationGracePeriodSeconds: 10
  enableServiceLinks: false
  {{- with .root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with .pod.nodeSelector }}
  nodeSelector: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .pod.affinity }}
  affinity: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "berth.apiServer" -}}
{{- with .Values.apiServer }}{{ if .host -}}
- {name: KUBERNETES_SERVICE_HOST, value: {{ quote .host }}}
- {name: KUBERNETES_SERVICE_PORT, value: {{ quote .port }}}
{{- end }}{{ end }}
{{- end }}

{{- define "berth.agentName" -}}
{{ .Values.masqueradeOnly | ternary "berth-masquerade" "berth" }}
{{- end }}
