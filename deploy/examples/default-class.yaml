# A default class and its pool: all that you need before you create a first fixed address.
# Change the CIDR to a range that overlaps no node's address, no podCIDR and no Service range.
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
