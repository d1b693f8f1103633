# Where the pods and their accounts go; it must exist. When empty, an installed berth stays where it is, and a new one
# goes into the release's namespace, or into kube-system if that is `default`. The ConfigMap is always in kube-system.
namespace: ""

image:
  repository: berth.dev/berth
  # The chart's appVersion when empty.
  tag: ""
  # Such as sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the pods' namespace.
  pullSecrets: []

# Stand in for ip-masq-agent beside another network plugin: no addresses, controller, CRDs or API access.
# Its pods mount the ConfigMap, so they always run in kube-system.
masqueradeOnly: false

masquerade:
  # The content of the ConfigMap ip-masq-agent, such as {nonMasqueradeCIDRs: [10.0.0.0/8]}.
  # When empty the chart makes no ConfigMap, and yours applies.
  config: {}

cni:
  # Where the container runtime looks for plugins and their configs.
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d

agent:
  # More flags for `berth agent`, such as --tunnel=always.
  args: []
  env: []
  # When empty: 50m and 64Mi (10m and 16Mi with masqueradeOnly), and a limit of 256Mi.
  resources: {}
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  # A node is not ready until its agent runs, and pods on tainted nodes need addresses too.
  tolerations:
    - operator: Exists
  podLabels: {}
  podAnnotations: {}
  # Nodes that update at once: a number, or a share such as 10%.
  maxUnavailable: 1
  minReadySeconds: 3
  # On the node's loopback, for the probes and the page.
  statusPort: 9742

controller:
  # More replicas wait as stand-bys.
  replicas: 1
  # Where the policy under `scheduling` is not in force, taint a node while it has no free address.
  taintFullNodes: true
  # Taint a node while its agent is down.
  taintDownAgents: true
  # On its node, for the probes and /metrics, so each replica needs a node of its own. 0 turns it off.
  port: 9744
  args: []
  env: []
  resources:
    requests:
      cpu: 20m
      memory: 64Mi
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  # Besides those that it needs to start before the pod network does.
  tolerations: []
  podLabels: {}
  podAnnotations: {}

# For clusters where the Service `kubernetes` does not work until the pod network does.
apiServer:
  host: ""
  port: 6443

# The ValidatingAdmissionPolicies that confine each agent to its node, and the controller to its own fields.
confinement:
  enabled: true

# The MutatingAdmissionPolicy that makes pods request berth.dev/ip.
scheduling:
  enabled: false
  # v1 or v1beta1. When empty, the one that the cluster serves.
  apiVersion: ""
  # Leave out pods that run on nodes without berth.
  namespaceSelector: {}
  objectSelector: {}

metrics:
  # Serve /metrics on each node's address.
  enabled: true
  port: 9743
  # For the Prometheus operator.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
