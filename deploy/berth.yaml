# berth as the cluster's network plugin: kubectl apply -f deploy/berth.yaml
# Nodes need spec.podCIDRs, which kube-controller-manager sets with --allocate-node-cidrs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth
  namespace: kube-system
  labels:
    app.kubernetes.io/name: berth
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth
  labels:
    app.kubernetes.io/name: berth
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # The berth.dev/Allocated and berth.dev/Programmed conditions.
  - apiGroups: [""]
    resources: [nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [berth.dev]
    resources: [ipclaims, ipallocations]
    verbs: [get, list, watch]
  # Holds, and the Programmed condition.
  - apiGroups: [berth.dev]
    resources: [ipclaims/status]
    verbs: [update, patch]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [ipamclaims]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth
  labels:
    app.kubernetes.io/name: berth
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: berth
subjects:
  - kind: ServiceAccount
    name: berth
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth
  namespace: kube-system
  labels:
    app.kubernetes.io/name: berth
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [ip-masq-agent]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth
  namespace: kube-system
  labels:
    app.kubernetes.io/name: berth
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: berth
subjects:
  - kind: ServiceAccount
    name: berth
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth
  namespace: kube-system
  labels:
    app.kubernetes.io/name: berth
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
  # One node at a time, so a bad release stops at the first. A node refuses a second agent, so no surge.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
      maxSurge: 0
  minReadySeconds: 3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: berth
    spec:
      serviceAccountName: berth
      hostNetwork: true
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 10
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      # A node is not ready until this pod runs, and pods on tainted nodes need addresses too.
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: berth.dev/berth:0.1.0
          imagePullPolicy: IfNotPresent
          command: [berth, agent]
          args:
            - --cni-bin-dir=/opt/cni/bin
            - --cni-conf-dir=/etc/cni/net.d
          env:
            - name: BERTH_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            # It enters pods' namespaces, loads eBPF programs and writes the node's network sysctls.
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
            # The eBPF maps count towards this. There is no CPU limit, which would slow pod start-up.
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
            - {name: state, mountPath: /var/lib/berth}
            - {name: run, mountPath: /run/berth}
            # The runtime mounts each pod's namespace here after this container has started.
            - {name: netns, mountPath: /run/netns, mountPropagation: HostToContainer}
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
      volumes:
        - name: state
          hostPath: {path: /var/lib/berth, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/berth, type: DirectoryOrCreate}
        - name: netns
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cni-bin
          hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
