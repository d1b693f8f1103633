# Each rack gets a /24 of its own when the first pod with `berth.dev/class: rack-local` lands there.
# Nodes need the label example.com/rack.
apiVersion: berth.dev/v1alpha1
kind: IPClass
metadata:
  name: rack-range
spec:
  ipFamily: IPv4
  prefixLength: 24
---
apiVersion: berth.dev/v1alpha1
kind: IPPool
metadata:
  name: racks
spec:
  cidr: 10.201.0.0/16
  classNames: [rack-range]
---
apiVersion: berth.dev/v1alpha1
kind: IPClass
metadata:
  name: rack-local
spec:
  ipFamily: IPv4
  parentClassName: rack-range
  poolPer: [example.com/rack]
  reservations: {leading: 2, trailing: 1}
