{{- if and .Values.confinement.enabled (not .Values.masqueradeOnly) }}
# RBAC cannot limit a patch to some fields, and the right to patch a Pod includes its image.
{{ include "berth.confine" (list "berth-controller" (include "berth.namespace" .)) }}
  matchConstraints:
    {{- include "berth.matchDefaults" $ | nindent 4 }}
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [nodes, pods]
        scope: "*"
  variables:
    - {name: resource, expression: request.resource.resource}
    - {name: old, expression: dyn(oldObject)}
    - {name: new, expression: dyn(object)}
  validations:
    - reason: Forbidden
      message: the controller may change no label, finalizer or owner, and no annotation but berth.dev/waiting-for
      expression: |-
        {{- include "berth.sameMetadata" "key == 'berth.dev/waiting-for'" | nindent 8 }}
    - reason: Forbidden
      message: the controller may change only the taints berth.dev/full and berth.dev/agent-down on a Node, with the effect NoSchedule
      expression: |-
        variables.resource != 'nodes' ||
        {{- include "berth.sameMap" (list "spec" "key == 'taints'") | nindent 8 }} &&
        {{- include "berth.sameList" (list "spec.?taints" "item.key in ['berth.dev/agent-down', 'berth.dev/full'] && item.effect == 'NoSchedule'") | nindent 8 }}
    - reason: Forbidden
      message: the controller may change only a Pod that has the gate berth.dev/reserve-first, and there only that gate and the node affinity
      expression: |-
        variables.resource != 'pods' ||
        variables.old.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'berth.dev/reserve-first') &&
        {{- include "berth.sameMap" (list "spec" "key in ['affinity', 'schedulingGates']") | nindent 8 }} &&
        {{- include "berth.sameList" (list "spec.?schedulingGates" "item.name == 'berth.dev/reserve-first'") | nindent 8 }}
{{- end }}
