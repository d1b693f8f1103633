{{/*
The namespace of the pods and their accounts. berth stays where it runs unless the value names another place, since a
move restarts every agent at once. `default` is what Helm says when nobody chose, and no place for privileged pods.
*/}}
{{- define "berth.namespace" -}}
{{- if .Values.masqueradeOnly -}}
  {{- if ne (.Values.namespace | default "kube-system") "kube-system" -}}
    {{- fail "masqueradeOnly runs only in kube-system, because its pods mount the ConfigMap kube-system/ip-masq-agent; unset the value `namespace`" -}}
  {{- end -}}
  kube-system
{{- else -}}
  {{- $chosen := eq .Release.Namespace "default" | ternary "kube-system" .Release.Namespace -}}
  {{- .Values.namespace | default (include "berth.currentNamespace" .) | default $chosen -}}
{{- end -}}
{{- end }}

{{/* Where berth runs now. Empty if it does not, or if Helm has no cluster to ask. */}}
{{- define "berth.currentNamespace" -}}
{{- $found := "" -}}
{{- $owner := dig "metadata" "annotations" dict (lookup "apps/v1" "DaemonSet" "kube-system" "berth-masquerade") -}}
{{- if and (eq (get $owner "meta.helm.sh/release-name") .Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") .Release.Namespace) -}}
  {{- $found = "kube-system" -}}
{{- end -}}
{{- range (lookup "rbac.authorization.k8s.io/v1" "ClusterRoleBinding" "" "berth").subjects -}}
  {{- if and (not $found) (eq .kind "ServiceAccount") (eq .name "berth") }}{{ $found = .namespace }}{{ end -}}
{{- end -}}
{{- $found -}}
{{- end }}

{{/* The version of the MutatingAdmissionPolicy API. `helm template` knows no kinds, only a Kubernetes version. */}}
{{- define "berth.schedulingVersion" -}}
{{- $served := .Capabilities.APIVersions -}}
{{- if .Values.scheduling.apiVersion -}}
  {{- .Values.scheduling.apiVersion -}}
{{- else if $served.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
  v1
{{- else if $served.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
  v1beta1
{{- else if $served.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" -}}
  {{- fail "scheduling.enabled needs the MutatingAdmissionPolicy API, which this cluster does not serve. On Kubernetes 1.34 and 1.35, give the API server --feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true. Or leave scheduling.enabled off, and the controller taints full nodes" -}}
{{- else -}}
  {{- semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version | ternary "v1" "v1beta1" -}}
{{- end -}}
{{- end }}
