# berth in place of ip-masq-agent, beside another network plugin: kubectl apply -f deploy/masquerade-only.yaml
# It reads the ConfigMap kube-system/ip-masq-agent from a volume and never calls the API.
# Do not run it beside deploy/berth.yaml, which masquerades too.
# Written by `cargo xtask manifests` from deploy/chart.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth-masquerade
  labels:
    app.kubernetes.io/name: berth-masquerade
    app.kubernetes.io/part-of: berth
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: berth-masquerade
  # A bad release stops at the first nodes. A node refuses a second agent, so there is no surge.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
      maxSurge: 0
  minReadySeconds: 3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: berth-masquerade
        app.kubernetes.io/part-of: berth
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 10
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      automountServiceAccountToken: false
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: berth.dev/berth:0.1.0
          imagePullPolicy: IfNotPresent
          command: [berth, agent]
          # ip-masq-agent's flags go here too, such as --enable-ipv6.
          args:
            - --masquerade-only
          env:
            - name: BERTH_NODE_NAME
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}
            - name: BERTH_LISTEN
              value: 127.0.0.1:9742
            # The node's address, or empty until a cloud provider sets one. With status.hostIP the pod would not start.
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}
            # The brackets suit an address of either family.
            - name: BERTH_METRICS_LISTEN
              value: "[$(NODE_ADDRESS)]:9743"
          ports:
            - {name: metrics, containerPort: 9743}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 10m
              memory: 16Mi
            # Leaves room to load the longest allowed list of ranges.
            limits:
              memory: 256Mi
          startupProbe:
            httpGet: {host: 127.0.0.1, port: 9742, path: /healthz}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9742, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9742, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 3
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/config, readOnly: true}
            - {name: run, mountPath: /run/berth}
      volumes:
        - name: config
          configMap:
            name: ip-masq-agent
            optional: true
            items:
              - {key: config, path: ip-masq-agent}
        # Holds the socket that `berth status` uses.
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
