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
                  With false, the address is the source of all its pod's outbound traffic. The
                  default is true.
                nullable: true
                type: boolean
              namespaceSelector:
                description: The namespaces that may use the class. Without it, all may.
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
                description: IPAMClaims for these networks use this class.
                items:
                  maxLength: 253
                  type: string
                maxItems: 256
                type: array
              parentClassName:
                description: The class whose prefixes become this class's pools.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              poolPer:
                default: []
                description: One pool is carved for each combination of these roles' values.
                items:
                  maxLength: 317
                  minLength: 1
                  type: string
                maxItems: 4
                type: array
              prefixLength:
                description: Claims get a prefix of this length. Without it they get one address.
                format: uint8
                maximum: 128.0
                minimum: 1.0
                nullable: true
                type: integer
              reclaimPolicy:
                default: Delete
                description: What becomes of the address when its claim is deleted.
                enum:
                - Delete
                - Retain
                type: string
              reservations:
                description: Kept back in every pool of the class.
                nullable: true
                properties:
                  leading:
                    default: 0
                    description: How many of a pool's first addresses, or prefixes, are kept back.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                  ranges:
                    default: []
                    description: Each is an address, a CIDR or FIRST-LAST.
                    items:
                      maxLength: 91
                      pattern: ^[0-9a-fA-F:.]+(/[0-9]+|-[0-9a-fA-F:.]+)?$
                      type: string
                    maxItems: 256
                    type: array
                  trailing:
                    default: 0
                    description: How many of its last are.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                type: object
              retentionLease:
                description: >-
                  How long a retained address is kept, such as 72h. Without it, until it is
                  released.
                maxLength: 32
                nullable: true
                pattern: ^([0-9]{1,6}(\.[0-9]+)?(ms|s|m|h))+$
                type: string
              uniqueWithin:
                default: []
                description: Claims that differ in one of these roles may have the same address.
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
                description: The scope that used and capacity describe.
                type: object
              pools:
                default: 0
                description: How many pools give out its addresses.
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
        description: A range of addresses that backs one or more classes.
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
                description: The classes that draw on it. They must agree on prefixLength and uniqueWithin.
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                maxItems: 64
                minItems: 1
                type: array
              drain:
                default: false
                description: Stops new allocations.
                type: boolean
              reservations:
                nullable: true
                properties:
                  leading:
                    default: 0
                    description: How many of a pool's first addresses, or prefixes, are kept back.
                    format: uint32
                    maximum: 4294967295.0
                    minimum: 0.0
                    type: integer
                  ranges:
                    default: []
                    description: Each is an address, a CIDR or FIRST-LAST.
                    items:
                      maxLength: 91
                      pattern: ^[0-9a-fA-F:.]+(/[0-9]+|-[0-9a-fA-F:.]+)?$
                      type: string
                    maxItems: 256
                    type: array
                  trailing:
                    default: 0
                    description: How many of its last are.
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
                description: It serves only claims whose scope has these values.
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
                description: The prefix length of all its allocations, fixed when the pool is first used.
                format: uint8
                maximum: 255.0
                minimum: 0.0
                nullable: true
                type: integer
              capacity:
                default: ""
                description: What one scope can have, without reservations.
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
                description: "While it is draining or being deleted: the first 32 of those who remain."
                items:
                  type: string
                type: array
              resting:
                default: []
                description: The latest releases, oldest first. They are given out again last.
                items:
                  type: string
                type: array
              uniqueWithin:
                default: []
                description: Fixed with allocationLength.
                items:
                  type: string
                type: array
              used:
                default: ""
                description: Allocations in its fullest scope, without reservations.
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
        description: An address or prefix that a workload keeps.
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
                description: The IPClass to draw on.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              ipFamily:
                description: Without a className, this family's default class applies.
                enum:
                - IPv4
                - IPv6
                - null
                nullable: true
                type: string
              reclaimPolicy:
                description: Overrides the class's.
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
                description: Values for the roles that the class and its pools need.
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
                description: The name of its IPAllocation.
                nullable: true
                type: string
              announce:
                default: false
                description: The class's setting.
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
                description: Who carries the address now.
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
                description: The class's setting.
                nullable: true
                type: boolean
              nodeSelector:
                additionalProperties:
                  type: string
                description: The labels that a node needs to carry the address.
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
                description: The claim's scope, with the roles that came from a node.
                type: object
              shared:
                default: false
                description: >-
                  Whether a claim in another scope may have the same address. Only one of them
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
        description: An address or prefix that is taken. Only berth writes these.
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
                description: The pool that it became.
                nullable: true
                type: string
              claim:
                description: The claim that has it, or had it.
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
                description: Set while it waits for a new claim of the same namespace and name.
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
                  The roles of the scope within which the address is unique. With none, it is
                  unique in the cluster.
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
          The source address that some pods have towards some destinations outside the
          cluster.
        properties:
          spec:
            properties:
              action:
                description: >-
                  Translate gives a flow one of the policy's addresses, Masquerade its node's,
                  and KeepSource its pod's.
                enum:
                - Translate
                - Masquerade
                - KeepSource
                type: string
              addresses:
                default: []
                description: >-
                  For Translate. Each is backed by an IPClaim in kube-system, and each pod uses
                  one of each family.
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
                      description: The IPClass to draw on. It must give single addresses.
                      maxLength: 253
                      minLength: 1
                      type: string
                    scope:
                      additionalProperties:
                        maxLength: 253
                        type: string
                      default: {}
                      description: Values for the roles that the class and its pools need.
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
                description: Addresses or CIDRs. The default is all. Pods, nodes and Services never count.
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
                description: "For Translate: the nodes that may be gateways. The default is any node where the address is valid."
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
                  Of the policies that match a flow, the one with the lowest priority wins. Ties
                  go by name.
                format: int32
                type: integer
              sources:
                description: The policy selects the pods that match any entry.
                items:
                  properties:
                    namespaceSelector:
                      description: The default is every namespace.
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
                      description: The default is every pod of those namespaces.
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
                description: Those that are allocated.
                items:
                  properties:
                    address:
                      type: string
                    claim:
                      description: Its IPClaim in kube-system.
                      type: string
                    node:
                      description: Its gateway.
                      nullable: true
                      type: string
                    number:
                      description: Tells it from the cluster's other egress addresses in the tunnel.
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
                description: The last generation of the spec that every Ready node had in its kernel.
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
