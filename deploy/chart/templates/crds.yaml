{{- /*
Helm never upgrades what is in a chart's crds/ folder, so these are templates. Deleting a CRD deletes its
objects, so Helm is told to keep them. files/crds.yaml is the output of `berth crds`.
*/}}
{{- if not .Values.masqueradeOnly }}
{{ .Files.Get "files/crds.yaml" | replace "\nmetadata:\n" "\nmetadata:\n  annotations:\n    helm.sh/resource-policy: keep\n" }}
{{- end }}
