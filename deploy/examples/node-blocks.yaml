# Nodes get growing blocks of eight addresses as they need them, each from its own rack's pool.
# Nodes must have the label example.com/rack, and no podCIDRs. A pool without a scope would serve every node.
apiVersion: berth.dev/v1alpha1
kind: IPClass
metadata:
  name: node-blocks
  annotations:
    berth.dev/is-node-block-class: "true"
spec:
  ipFamily: IPv4
  prefixLength: 29
---
apiVersion: berth.dev/v1alpha1
kind: IPPool
metadata:
  name: blocks-rack-a
spec:
  cidr: 100.64.0.0/20
  classNames: [node-blocks]
  scope: {example.com/rack: a}
---
apiVersion: berth.dev/v1alpha1
kind: IPPool
metadata:
  name: blocks-rack-b
spec:
  cidr: 100.64.16.0/20
  classNames: [node-blocks]
  scope: {example.com/rack: b}
