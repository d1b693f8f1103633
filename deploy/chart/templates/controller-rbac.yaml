{{- if not .Values.masqueradeOnly }}
{{ include "berth.account" (list "berth-controller" (include "berth.namespace" .)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "berth.metadata" "berth-controller" }}
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # It patches its two taints, and the gate berth.dev/reserve-first with the pod's affinity.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get, list, watch]
  # Full nodes are tainted only where this policy is not in force.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
    resourceNames: [berth-address-request]
    verbs: [get]
  # No pool gives out the API server's addresses.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [get]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ipaddresses]
    verbs: [list, watch, create, delete]
  - apiGroups: [berth.dev]
    resources: [ipclasses, egresspolicies]
    verbs: [get, list, watch]
  - apiGroups: [berth.dev]
    resources: [ippools, ipclaims, ipallocations]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [berth.dev]
    resources: [ipclasses/status, ippools/status, ipclaims/status, egresspolicies/status]
    verbs: [update]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [ipamclaims]
    verbs: [get, list, watch, patch]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [ipamclaims/status]
    verbs: [update]
  # It installs this CRD where no other project has.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [ipamclaims.k8s.cni.cncf.io]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "berth.systemMetadata" "berth-controller" }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [berth-controller]
    verbs: [get, update]
{{- end }}
