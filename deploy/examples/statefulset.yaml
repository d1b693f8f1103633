# Each replica gets a generated claim, db-0.fixed and db-1.fixed, and keeps it until a scale-down removes that replica.
# Apply default-class.yaml first.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  replicas: 2
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
      annotations:
        berth.dev/class: fixed
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1
          command: [httpd, -f, -p, "8080"]
