{{- if and .Values.confinement.enabled (not .Values.masqueradeOnly) }}
# All agents share one account. This confines each to the node that its token names.
{{ include "berth.confine" (list "berth" (include "berth.namespace" .)) }}
  matchConstraints:
    {{- include "berth.matchDefaults" $ | nindent 4 }}
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [nodes/status, pods/status, events]
        scope: "*"
      - apiGroups: [berth.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [ipclaims, ipclaims/status]
        scope: "*"
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - {name: resource, expression: request.resource.resource}
    - {name: old, expression: dyn(oldObject)}
    - {name: new, expression: dyn(object)}
    - name: isHold
      expression: variables.resource == 'ipclaims' && request.operation == 'UPDATE'
    - name: claim
      expression: "request.operation == 'CREATE' ? variables.new.metadata : variables.old.metadata"
    - name: isBlock
      expression: request.namespace == 'kube-system' && variables.claim.?labels[?'berth.dev/node-block'].hasValue()
    - name: isOwnBlock
      expression: >-
        variables.isBlock && variables.claim.?ownerReferences.orValue([]).size() == 1 &&
        variables.claim.ownerReferences.all(owner, owner.apiVersion == 'v1' && owner.kind == 'Node' &&
          owner.name == variables.node && owner.uid == variables.claim.labels['berth.dev/node-block'])
  # The default reason is Invalid, which an agent takes for an object that has been replaced.
  validations:
    - reason: Forbidden
      message: the token names no node; an agent needs the token that the kubelet gives its pod
      expression: variables.node != ''
    - reason: Forbidden
      message: an agent may write only to its own Node
      expression: variables.resource != 'nodes' || request.name == variables.node
    - reason: Forbidden
      message: an agent may write only to the Pods of its own node
      expression: variables.resource != 'pods' || variables.old.spec.?nodeName.orValue('') == variables.node
    - reason: Forbidden
      message: an agent may change only berth's conditions, annotations and capacity on its Node
      expression: |-
        variables.resource != 'nodes' ||
        {{- include "berth.sameMetadata" "key in ['berth.dev/node-network', 'berth.dev/retired-pod-cidrs']" | nindent 8 }} &&
        {{- include "berth.sameMap" (list "status" "key in ['allocatable', 'capacity', 'conditions']") | nindent 8 }} &&
        {{- include "berth.sameMap" (list "status.?allocatable" "key == 'berth.dev/ip'") | nindent 8 }} &&
        {{- include "berth.sameMap" (list "status.?capacity" "key == 'berth.dev/ip'") | nindent 8 }} &&
        {{- include "berth.sameList" (list "status.?conditions" "item.type.startsWith('berth.dev/') || item.type == 'NetworkUnavailable'") | nindent 8 }}
    - reason: Forbidden
      message: an agent may change only berth's conditions and the network status on a Pod
      expression: |-
        variables.resource != 'pods' ||
        {{- include "berth.sameMetadata" "key == 'k8s.v1.cni.cncf.io/network-status'" | nindent 8 }} &&
        {{- include "berth.sameMap" (list "status" "key == 'conditions'") | nindent 8 }} &&
        {{- include "berth.sameList" (list "status.?conditions" "item.type.startsWith('berth.dev/')") | nindent 8 }}
    - reason: Forbidden
      message: an agent may raise Events only in its own node's name, about that Node or a Pod
      expression: >-
        variables.resource != 'events' ||
        variables.new.?source.?component.orValue('') == 'berth' &&
        variables.new.source.?host.orValue('') == variables.node &&
        variables.new.?reportingComponent.orValue('') in ['', 'berth'] &&
        variables.new.?reportingInstance.orValue('') in ['', variables.node] &&
        (variables.new.involvedObject.?kind.orValue('') == 'Pod' ||
         variables.new.involvedObject.?kind.orValue('') == 'Node' && variables.new.involvedObject.name == variables.node)
    - reason: Forbidden
      message: an agent may make, hold and delete only the block claims that its own Node owns
      expression: variables.resource != 'ipclaims' || variables.isOwnBlock || variables.isHold && !variables.isBlock
    - reason: Forbidden
      message: the claim for a block may name only a class, and has no finalizer yet
      expression: >-
        variables.resource != 'ipclaims' || request.operation != 'CREATE' ||
        !has(variables.claim.finalizers) && !has(variables.new.spec.address) &&
        variables.new.spec.?scope.orValue({}).size() == 0
    - reason: Forbidden
      message: an agent may take only a free claim, for its own node, and end only its own node's hold
      expression: >-
        !variables.isHold ||
        [variables.old, variables.new].exists(claim, claim.?status.?holder.hasValue()) &&
        [variables.old, variables.new].all(claim, claim.?status.?holder.nodeName.orValue(variables.node) == variables.node)
    - reason: Forbidden
      message: an agent may change only the holder and the Programmed condition of a claim
      expression: |-
        !variables.isHold ||
        {{- include "berth.sameMap" (list "status" "key in ['conditions', 'holder']") | nindent 8 }} &&
        {{- include "berth.sameList" (list "status.?conditions" "item.type == 'Programmed'") | nindent 8 }}
{{- end }}
