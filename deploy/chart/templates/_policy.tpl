{{/* The start of the ValidatingAdmissionPolicy for an account, after its binding. Takes its name and namespace. */}}
{{- define "berth.confine" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "berth.metadata" (first .) }}
spec:
  policyName: {{ first . }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "berth.metadata" (first .) }}
spec:
  failurePolicy: Fail
  matchConditions:
    - name: berths-account
      expression: request.userInfo.username == 'system:serviceaccount:{{ last . }}:{{ first . }}'
{{- end }}

{{/* CEL: a map is the same before and after the write, but for the keys for which a test of `key` holds. */}}
{{- define "berth.sameMap" -}}
[[variables.old.?{{ index . 0 }}.orValue({}), variables.new.?{{ index . 0 }}.orValue({})]].all(pair,
  pair.all(side, side.all(key, {{ index . 1 }} || pair[0][?key] == pair[1][?key])))
{{- end }}

{{/* CEL: a list holds the same before and after the write, but for the items for which a test of `item` holds. */}}
{{- define "berth.sameList" -}}
[[variables.old.?{{ index . 0 }}.orValue([]), variables.new.?{{ index . 0 }}.orValue([])]].all(pair,
  pair.all(side, side.all(item, {{ index . 1 }} || item in pair[0] && item in pair[1])))
{{- end }}

{{/* CEL: labels, finalizers and owners are as they were, and so are the annotations that are not berth's. */}}
{{- define "berth.sameMetadata" -}}
{{ include "berth.sameMap" (list "metadata" "key in ['annotations', 'generation', 'managedFields', 'resourceVersion']") }} &&
{{ include "berth.sameMap" (list "metadata.?annotations" .) }}
{{- end }}

{{/* Server-side apply takes matchConstraints whole, so without its defaults Helm would conflict with kubectl. */}}
{{- define "berth.matchDefaults" -}}
matchPolicy: Equivalent
namespaceSelector: {}
objectSelector: {}
{{- end }}
