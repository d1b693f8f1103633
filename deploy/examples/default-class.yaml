# All the set-up that a first fixed address needs. Change the CIDR to a range that nothing else uses:
# no node, no node's podCIDR and no Service.
apiVersion: berth.dev/v1alpha1
kind: IPClass
metadata:
  name: fixed
  annotations:
    berth.dev/is-default-class: "true"
spec:
  ipFamily: IPv4
---
apiVersion: berth.dev/v1alpha1
kind: IPPool
metadata:
  name: fixed
spec:
  cidr: 10.200.0.0/24
  classNames: [fixed]
