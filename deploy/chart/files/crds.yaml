---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipclasses.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: IPClass
    plural: ipclasses
    singular: ipclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.ipFamily
      name: Family
      type: string
    - jsonPath: .spec.reclaimPolicy
      name: Reclaim
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.pools
      name: Pools
      type: integer
    - jsonPath: .status.used
      name: Used
      type: string
    - jsonPath: .status.capacity
      name: Capacity
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A kind of address that workloads can ask for.
        properties:
          spec:
            properties:
              announce:
                default: false
                description: Whether the holder's node answers ARP and NDP for the address on its uplink.
                type: boolean
              ipFamily:
                enum:
                - IPv4
                - IPv6
                type: string
              masquerade:
                description: >-
                  If false, all of a pod's outbound traffic keeps the claimed address as its
                  source. The default is true.
                nullable: true
                type: boolean
              namespaceSelector:
                description: The namespaces that may use this class. If not set, every namespace may.
                nullable: true
                properties:
                  matchExpressions:
                    default: []
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          default: []
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    default: {}
                    type: object
                type: object
              networks:
                default: []
                description: An IPAMClaim uses this class if its spec.network is in this list.
                items:
                  maxLength: 253
                  type: string
                maxItems: 256
                type: array
              parentClassName:
                description: >-
                  The parent class. The controller takes prefixes from it on demand, and makes
                  each one a pool of this class.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              poolPer:
                default: []
                description: |-
                  Scope keys. The controller carves one pool from the parent class for each combination of their values.
                  For example, `example.com/rack` gives each rack a pool of its own.
                items:
                  maxLength: 317
                  minLength: 1
                  type: string
                maxItems: 4
                type: array
              prefixLength:
                description: >-
                  Each claim gets a prefix of this length. If not set, each claim gets a single
                  address.
                format: uint8
                maximum: 128.0
                minimum: 1.0
                nullable: true
                type: integer
              reclaimPolicy:
                default: Delete
                description: |-
                  What happens to an address when its claim is deleted.
                  Delete frees it. Retain keeps it for a later claim of the same namespace, name and class.
                enum:
                - Delete
                - Retain
                type: string
              reservations:
                description: Addresses that are never given to claims, in every pool of this class.
                nullable: true
                properties:
                  leading:
                    default: 0
                    description: >-
                      How many addresses, or prefixes, at the start of a pool are never given to
                      claims.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                  ranges:
                    default: []
                    description: >-
                      Other addresses to reserve. Each entry is an address, a CIDR, or a range such
                      as 10.0.0.10-10.0.0.20.
                    items:
                      maxLength: 91
                      pattern: ^[0-9a-fA-F:.]+(/[0-9]+|-[0-9a-fA-F:.]+)?$
                      type: string
                    maxItems: 256
                    type: array
                  trailing:
                    default: 0
                    description: How many addresses, or prefixes, at the end of a pool are never given to claims.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                type: object
              retentionLease:
                description: >-
                  How long a retained address is kept, such as 72h. If not set, it is kept until
                  `berth release` frees it.
                maxLength: 32
                nullable: true
                pattern: ^([0-9]{1,6}(\.[0-9]+)?(ms|s|m|h))+$
                type: string
              uniqueWithin:
                default: []
                description: >-
                  Scope keys. Two claims that have different values for one of these keys may get
                  the same address.
                items:
                  maxLength: 317
                  minLength: 1
                  type: string
                maxItems: 4
                type: array
            required:
            - ipFamily
            type: object
            x-kubernetes-validations:
            - message: an IPv4 prefixLength is at most 32
              rule: self.ipFamily == 'IPv6' || self.?prefixLength.orValue(32) <= 32
            - message: poolPer needs a parentClassName to carve from
              rule: size(self.poolPer) == 0 || has(self.parentClassName)
            - message: ipFamily is immutable
              rule: "has(self.ipFamily) ? has(oldSelf.ipFamily) && self.ipFamily == oldSelf.ipFamily : !has(oldSelf.ipFamily)"
            - message: prefixLength is immutable
              rule: "has(self.prefixLength) ? has(oldSelf.prefixLength) && self.prefixLength == oldSelf.prefixLength : !has(oldSelf.prefixLength)"
            - message: parentClassName is immutable
              rule: "has(self.parentClassName) ? has(oldSelf.parentClassName) && self.parentClassName == oldSelf.parentClassName : !has(oldSelf.parentClassName)"
            - message: poolPer is immutable
              rule: "has(self.poolPer) ? has(oldSelf.poolPer) && self.poolPer == oldSelf.poolPer : !has(oldSelf.poolPer)"
            - message: uniqueWithin is immutable
              rule: "has(self.uniqueWithin) ? has(oldSelf.uniqueWithin) && self.uniqueWithin == oldSelf.uniqueWithin : !has(oldSelf.uniqueWithin)"
          status:
            nullable: true
            properties:
              capacity:
                default: ""
                type: string
              conditions:
                default: []
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              fullestScope:
                additionalProperties:
                  type: string
                default: {}
                description: >-
                  The scope with the largest share of its addresses in use. The fields used and
                  capacity describe this scope.
                type: object
              pools:
                default: 0
                description: How many pools give out addresses for this class.
                format: uint32
                maximum: 4294967295.0
                minimum: 0.0
                type: integer
              used:
                default: ""
                type: string
            type: object
        required:
        - spec
        title: IPClass
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ippools.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: IPPool
    plural: ippools
    singular: ippool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.cidr
      name: CIDR
      type: string
    - jsonPath: .spec.classNames
      name: Classes
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=='Ready')].reason
      name: Reason
      type: string
    - jsonPath: .status.used
      name: Used
      type: string
    - jsonPath: .status.capacity
      name: Capacity
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A range from which one or more classes give out addresses.
        properties:
          spec:
            properties:
              cidr:
                maxLength: 49
                type: string
                x-kubernetes-validations:
                - message: must be an address, or a CIDR with no host bits
                  rule: isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())
              classNames:
                description: >-
                  The IPClasses that take addresses from this pool. They must have the same
                  prefixLength and uniqueWithin.
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                maxItems: 64
                minItems: 1
                type: array
              drain:
                default: false
                description: If true, the pool makes no new allocations. Existing allocations stay.
                type: boolean
              reservations:
                nullable: true
                properties:
                  leading:
                    default: 0
                    description: >-
                      How many addresses, or prefixes, at the start of a pool are never given to
                      claims.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                  ranges:
                    default: []
                    description: >-
                      Other addresses to reserve. Each entry is an address, a CIDR, or a range such
                      as 10.0.0.10-10.0.0.20.
                    items:
                      maxLength: 91
                      pattern: ^[0-9a-fA-F:.]+(/[0-9]+|-[0-9a-fA-F:.]+)?$
                      type: string
                    maxItems: 256
                    type: array
                  trailing:
                    default: 0
                    description: How many addresses, or prefixes, at the end of a pool are never given to claims.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                type: object
              scope:
                additionalProperties:
                  maxLength: 253
                  type: string
                default: {}
                description: "The pool serves only claims whose scope has these keys and values, such as `example.com/rack: a`."
                maxProperties: 16
                type: object
            required:
            - cidr
            - classNames
            type: object
            x-kubernetes-validations:
            - message: cidr is immutable
              rule: "has(self.cidr) ? has(oldSelf.cidr) && self.cidr == oldSelf.cidr : !has(oldSelf.cidr)"
            - message: scope is immutable
              rule: "has(self.scope) ? has(oldSelf.scope) && self.scope == oldSelf.scope : !has(oldSelf.scope)"
          status:
            nullable: true
            properties:
              allocationLength:
                description: >-
                  The prefix length of every allocation in this pool. It is set when the pool is
                  first used, and never changes.
                format: uint8
                maximum: 255.0
                minimum: 0.0
                nullable: true
                type: integer
              capacity:
                default: ""
                description: >-
                  The number of allocations that the pool can make in one scope, not counting
                  reservations.
                type: string
              conditions:
                default: []
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              remaining:
                default: []
                description: >-
                  While the pool is draining or being deleted, the first 32 allocations that
                  remain in it.
                items:
                  type: string
                type: array
              resting:
                default: []
                description: The most recently released addresses, oldest first. The pool reuses them last.
                items:
                  type: string
                type: array
              uniqueWithin:
                default: []
                description: >-
                  The uniqueWithin of the pool's classes. It is set when the pool is first used,
                  and never changes.
                items:
                  type: string
                type: array
              used:
                default: ""
                description: >-
                  The number of allocations in the pool's fullest scope, not counting
                  reservations.
                type: string
            type: object
        required:
        - spec
        title: IPPool
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipclaims.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: IPClaim
    plural: ipclaims
    singular: ipclaim
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.className
      name: Class
      type: string
    - jsonPath: .status.address
      name: Address
      type: string
    - jsonPath: .status.conditions[?(@.type=='Allocated')].status
      name: Allocated
      type: string
    - jsonPath: .status.conditions[?(@.type=='Programmed')].status
      name: Programmed
      type: string
    - jsonPath: .status.holder.podName
      name: Pod
      type: string
    - jsonPath: .status.holder.nodeName
      name: Node
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A request for an address or prefix that outlives pods.
        properties:
          spec:
            properties:
              address:
                description: A particular address, or prefix, to ask for.
                maxLength: 49
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be an address, or a CIDR with no host bits
                  rule: isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())
              className:
                description: The IPClass that the address comes from.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              ipFamily:
                description: >-
                  IPv4 or IPv6. If className is not set, the claim uses the default class of this
                  family.
                enum:
                - IPv4
                - IPv6
                - null
                nullable: true
                type: string
              reclaimPolicy:
                description: >-
                  What happens to the address when this claim is deleted. Overrides the class's
                  reclaimPolicy.
                enum:
                - Delete
                - Retain
                - null
                nullable: true
                type: string
              scope:
                additionalProperties:
                  maxLength: 253
                  type: string
                default: {}
                description: |-
                  Values for the scope keys that the class and its pools need, such as `example.com/rack: a`.
                  If a key is omitted, berth copies it from the labels of the pod's node.
                maxProperties: 16
                type: object
            type: object
            x-kubernetes-validations:
            - message: name a className or an ipFamily
              rule: has(self.className) || has(self.ipFamily)
            - message: className is immutable
              rule: "has(self.className) ? has(oldSelf.className) && self.className == oldSelf.className : !has(oldSelf.className)"
            - message: ipFamily is immutable
              rule: "has(self.ipFamily) ? has(oldSelf.ipFamily) && self.ipFamily == oldSelf.ipFamily : !has(oldSelf.ipFamily)"
            - message: address is immutable
              rule: "has(self.address) ? has(oldSelf.address) && self.address == oldSelf.address : !has(oldSelf.address)"
            - message: scope is immutable
              rule: "has(self.scope) ? has(oldSelf.scope) && self.scope == oldSelf.scope : !has(oldSelf.scope)"
          status:
            nullable: true
            properties:
              address:
                description: The address or prefix, once the claim is bound.
                maxLength: 49
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be an address, or a CIDR with no host bits
                  rule: isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())
              allocation:
                description: The name of the IPAllocation that reserves the address.
                nullable: true
                type: string
              announce:
                default: false
                description: >-
                  Copied from the class. If true, the holder's node answers ARP and NDP for the
                  address on its uplink.
                type: boolean
              className:
                nullable: true
                type: string
              conditions:
                default: []
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              holder:
                description: The one node, and pod, that may use the address now.
                nullable: true
                properties:
                  containerID:
                    type: string
                  ifname:
                    type: string
                  nodeName:
                    type: string
                  nodeUID:
                    type: string
                  podName:
                    type: string
                  podUID:
                    type: string
                required:
                - containerID
                - ifname
                - nodeName
                - nodeUID
                - podName
                - podUID
                type: object
              masquerade:
                description: >-
                  Copied from the class. If false, the pod's outbound traffic keeps this address
                  as its source.
                nullable: true
                type: boolean
              nodeSelector:
                additionalProperties:
                  type: string
                description: The labels that a node must have to hold this claim.
                type: object
              pool:
                nullable: true
                type: string
              poolPrefixLength:
                format: uint8
                maximum: 255.0
                minimum: 0.0
                nullable: true
                type: integer
              scope:
                additionalProperties:
                  type: string
                description: >-
                  The claim's scope, including the scope keys that berth copied from a node's
                  labels.
                type: object
              shared:
                default: false
                description: >-
                  Whether a claim in another scope may have the same address. Only one such claim
                  can be held at a time.
                type: boolean
            type: object
            x-kubernetes-validations:
            - message: address is immutable
              rule: "!has(oldSelf.address) || (has(self.address) && self.address == oldSelf.address)"
            - message: only a bound claim can have a holder
              rule: "!has(self.holder) || has(self.address)"
        required:
        - spec
        title: IPClaim
        type: object
    selectableFields:
    - jsonPath: .status.shared
    - jsonPath: .status.holder.nodeName
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ipallocations.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: IPAllocation
    plural: ipallocations
    singular: ipallocation
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.address
      name: Address
      type: string
    - jsonPath: .spec.pool
      name: Pool
      type: string
    - jsonPath: .spec.purpose
      name: Purpose
      type: string
    - jsonPath: .spec.claim.namespace
      name: Namespace
      type: string
    - jsonPath: .spec.claim.name
      name: Claim
      type: string
    - jsonPath: .spec.retained.since
      name: Retained
      type: date
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Reserves one address or prefix of a pool. Only berth writes IPAllocations.
        properties:
          spec:
            properties:
              address:
                maxLength: 49
                type: string
                x-kubernetes-validations:
                - message: must be an address, or a CIDR with no host bits
                  rule: isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())
              carvedPool:
                description: The name of the carved pool that was made from this prefix.
                nullable: true
                type: string
              claim:
                description: >-
                  The IPClaim that has this address or, if the address is retained, the one that
                  had it.
                nullable: true
                properties:
                  name:
                    type: string
                  namespace:
                    type: string
                  uid:
                    type: string
                required:
                - name
                - namespace
                - uid
                type: object
              className:
                nullable: true
                type: string
              pool:
                maxLength: 253
                type: string
              purpose:
                enum:
                - Claim
                - Reservation
                - PoolCarve
                type: string
              retained:
                description: "Set while the address is retained: its claim was deleted, and it is kept for one of the same namespace and name."
                nullable: true
                properties:
                  since:
                    format: date-time
                    type: string
                  until:
                    format: date-time
                    nullable: true
                    type: string
                required:
                - since
                type: object
              scope:
                additionalProperties:
                  maxLength: 253
                  type: string
                default: {}
                maxProperties: 16
                type: object
              uniqueWithin:
                default: []
                description: >-
                  The scope keys within whose values the address is unique. If empty, the address
                  is unique in the cluster.
                items:
                  type: string
                type: array
            required:
            - address
            - pool
            - purpose
            type: object
            x-kubernetes-validations:
            - message: address is immutable
              rule: "has(self.address) ? has(oldSelf.address) && self.address == oldSelf.address : !has(oldSelf.address)"
            - message: pool is immutable
              rule: "has(self.pool) ? has(oldSelf.pool) && self.pool == oldSelf.pool : !has(oldSelf.pool)"
            - message: purpose is immutable
              rule: "has(self.purpose) ? has(oldSelf.purpose) && self.purpose == oldSelf.purpose : !has(oldSelf.purpose)"
            - message: scope is immutable
              rule: "has(self.scope) ? has(oldSelf.scope) && self.scope == oldSelf.scope : !has(oldSelf.scope)"
        required:
        - spec
        title: IPAllocation
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: egresspolicies.berth.dev
spec:
  group: berth.dev
  names:
    categories:
    - berth
    kind: EgressPolicy
    plural: egresspolicies
    singular: egresspolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.priority
      name: Priority
      type: integer
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .status.addresses[0].address
      name: Address
      type: string
    - jsonPath: .status.addresses[0].node
      name: Gateway
      type: string
    - jsonPath: .status.conditions[?(@.type=='Allocated')].status
      name: Allocated
      type: string
    - jsonPath: .status.conditions[?(@.type=='Programmed')].status
      name: Programmed
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Sets the source address of selected pods' traffic to selected destinations
          outside the cluster.
        properties:
          spec:
            properties:
              action:
                description: |-
                  Which source address matching traffic gets.
                  Translate uses one of the policy's addresses, Masquerade uses the node's address, and KeepSource keeps the pod's.
                enum:
                - Translate
                - Masquerade
                - KeepSource
                type: string
              addresses:
                default: []
                description: |-
                  The egress addresses, for the action Translate. The controller makes an IPClaim in kube-system for each.
                  Each pod uses one of these addresses per IP family.
                items:
                  properties:
                    address:
                      description: A particular address to ask for.
                      maxLength: 49
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: must be an address, or a CIDR with no host bits
                        rule: isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())
                    className:
                      description: >-
                        The IPClass that the address comes from. The class must give single addresses,
                        not prefixes.
                      maxLength: 253
                      minLength: 1
                      type: string
                    scope:
                      additionalProperties:
                        maxLength: 253
                        type: string
                      default: {}
                      description: "Values for the scope keys that the class and its pools need, such as `example.com/rack: a`."
                      maxProperties: 16
                      type: object
                  required:
                  - className
                  type: object
                  x-kubernetes-validations:
                  - message: must be one address, and not a CIDR
                    rule: "!has(self.address) || !self.address.contains('/')"
                maxItems: 16
                type: array
              destinations:
                description: |-
                  The destination addresses or CIDRs that the policy applies to. The default is every destination.
                  The policy never applies to traffic to pods, nodes or Services.
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be an address, or a CIDR with no host bits
                    rule: isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())
                maxItems: 1024
                minItems: 1
                nullable: true
                type: array
              except:
                default: []
                description: Addresses or CIDRs to leave out of the destinations.
                items:
                  maxLength: 49
                  type: string
                  x-kubernetes-validations:
                  - message: must be an address, or a CIDR with no host bits
                    rule: isIP(self) || (isCIDR(self) && cidr(self) == cidr(self).masked())
                maxItems: 1024
                type: array
              gatewaySelector:
                description: >-
                  The nodes that may be gateways, for the action Translate. The default is any
                  node where the address is valid.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          maxLength: 317
                          minLength: 1
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            maxLength: 63
                            type: string
                          maxItems: 256
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 32
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      type: string
                    maxProperties: 32
                    type: object
                type: object
              priority:
                default: 100
                description: >-
                  If several policies match a flow, the one with the lowest number wins. Ties are
                  broken by the policy's name.
                format: int32
                type: integer
              sources:
                description: The pods that the policy applies to. A pod is selected if it matches any entry.
                items:
                  properties:
                    namespaceSelector:
                      description: Selects namespaces by their labels. The default is every namespace.
                      properties:
                        matchExpressions:
                          items:
                            properties:
                              key:
                                maxLength: 317
                                minLength: 1
                                type: string
                              operator:
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                items:
                                  maxLength: 63
                                  type: string
                                maxItems: 256
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: In and NotIn need values, and the other operators take none
                              rule: >-
                                (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                                0)
                          maxItems: 32
                          type: array
                        matchLabels:
                          additionalProperties:
                            maxLength: 63
                            type: string
                          maxProperties: 32
                          type: object
                      type: object
                    podSelector:
                      description: Selects pods in those namespaces by their labels. The default is every pod.
                      properties:
                        matchExpressions:
                          items:
                            properties:
                              key:
                                maxLength: 317
                                minLength: 1
                                type: string
                              operator:
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                items:
                                  maxLength: 63
                                  type: string
                                maxItems: 256
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: In and NotIn need values, and the other operators take none
                              rule: >-
                                (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                                0)
                          maxItems: 32
                          type: array
                        matchLabels:
                          additionalProperties:
                            maxLength: 63
                            type: string
                          maxProperties: 32
                          type: object
                      type: object
                  type: object
                maxItems: 32
                minItems: 1
                type: array
            required:
            - action
            - sources
            type: object
            x-kubernetes-validations:
            - message: Translate needs at least one entry in addresses
              rule: self.action != 'Translate' || size(self.addresses) > 0
            - message: addresses and gatewaySelector go only with the action Translate
              rule: >-
                self.action == 'Translate' || (size(self.addresses) == 0 &&
                !has(self.gatewaySelector))
          status:
            nullable: true
            properties:
              addresses:
                default: []
                description: The policy's egress addresses that have been allocated.
                items:
                  properties:
                    address:
                      type: string
                    claim:
                      description: The name of this address's IPClaim, in kube-system.
                      type: string
                    node:
                      description: "The gateway: the node that sends traffic from this address."
                      nullable: true
                      type: string
                    number:
                      description: >-
                        The number that identifies this egress address in the tunnel. It is unique in
                        the cluster.
                      format: uint8
                      maximum: 255.0
                      minimum: 1.0
                      type: integer
                  required:
                  - address
                  - claim
                  - number
                  type: object
                type: array
              conditions:
                default: []
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                default: 0
                description: >-
                  The latest generation of the spec that every Ready node has programmed into its
                  kernel.
                format: int64
                type: integer
            type: object
        required:
        - spec
        title: EgressPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
