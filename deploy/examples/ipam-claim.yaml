# A pod that keeps its addresses through an IPAMClaim. They appear in the IPAMClaim's status.ips.
# Apply default-class.yaml first.
apiVersion: k8s.cni.cncf.io/v1alpha1
kind: IPAMClaim
metadata:
  name: app
spec:
  network: ""
  interface: ""
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 1
  # An address has one holder at a time, so the old pod must go before the new one can start.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
      annotations:
        k8s.ovn.org/primary-udn-ipamclaim: app
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1
          command: [httpd, -f, -p, "8080"]
