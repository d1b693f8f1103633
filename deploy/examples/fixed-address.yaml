# A pod that keeps its address wherever it runs. Apply default-class.yaml first.
apiVersion: berth.dev/v1alpha1
kind: IPClaim
metadata:
  name: web
spec:
  ipFamily: IPv4
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 1
  # An address has one holder at a time, so the old pod must go before the new one can start.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
      annotations:
        berth.dev/claim: web
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1
          command: [httpd, -f, -p, "8080"]
