{{- if not .Values.masqueradeOnly }}
{{ include "berth.account" (list "berth" (include "berth.namespace" .)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.metadata" "berth" }}
rules:
  # A claim is taken only after a fresh read of the Node and the Pod.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch]
  # berth's conditions and annotations, and the capacity for berth.dev/ip.
  - apiGroups: [""]
    resources: [nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [berth.dev]
    resources: [ipclasses, ipallocations, egresspolicies]
    verbs: [list, watch]
  - apiGroups: [berth.dev]
    resources: [ipclaims]
    verbs: [get, list, watch]
  # Holds, and the Programmed condition.
  - apiGroups: [berth.dev]
    resources: [ipclaims/status]
    verbs: [update]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [ipamclaims]
    verbs: [get]
  # Network policy and egress policy. Their selectors read the labels of namespaces.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  # To notice when ClusterNetworkPolicy is installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [clusternetworkpolicies.policy.networking.k8s.io]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "berth.systemMetadata" "berth" }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [ip-masq-agent]
    verbs: [list, watch]
  # The claims for its node's blocks.
  - apiGroups: [berth.dev]
    resources: [ipclaims]
    verbs: [create, delete]
{{- end }}
