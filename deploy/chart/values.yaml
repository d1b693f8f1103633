# The namespace for berth's pods and ServiceAccounts. It must exist. When empty, an existing installation stays where it
# is, and a new one goes into the release's namespace, or into kube-system if the release's namespace is `default`.
# The masquerade ConfigMap is always in kube-system.
namespace: ""

image:
  repository: berth.dev/berth
  # When empty, the chart's appVersion.
  tag: ""
  # An image digest, such as sha256:..., to use instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the pods' namespace.
  pullSecrets: []

# Only masquerade, as a replacement for ip-masq-agent, while another CNI plugin networks the pods. berth then gives out
# no addresses, and has no controller, CRDs or API access. The agents mount the masquerade ConfigMap, so they always
# run in kube-system.
masqueradeOnly: false

masquerade:
  # The content of the ConfigMap ip-masq-agent, such as {nonMasqueradeCIDRs: [10.0.0.0/8]}.
  # When empty, the chart makes no ConfigMap, and berth uses yours if you have one.
  config: {}

cni:
  # Where the container runtime looks for plugins and their configs.
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d

agent:
  # More flags for `berth agent`, such as --tunnel=always.
  args: []
  env: []
  # When empty: requests of 50m CPU and 64Mi memory (10m and 16Mi with masqueradeOnly), and a memory limit of 256Mi.
  resources: {}
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  # Tolerate every taint: a node is not Ready until its agent runs, and pods on tainted nodes need addresses too.
  tolerations:
    - operator: Exists
  podLabels: {}
  podAnnotations: {}
  # How many nodes update their agent at once: a number, or a percentage such as 10%.
  maxUnavailable: 1
  minReadySeconds: 3
  # The port for the kubelet's health checks and the status page. It listens on the node's loopback address.
  statusPort: 9742

controller:
  # One replica leads, and any others wait on standby.
  replicas: 1
  # Taint a node while it has no free pod address, unless the admission policy under `scheduling` is in force.
  taintFullNodes: true
  # Taint a node while its agent is down.
  taintDownAgents: true
  # The port for the kubelet's health checks and /metrics. It is opened on the node, so each replica needs a node of
  # its own. 0 turns the port off.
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
  # Extra tolerations. The controller always has those that it needs to start before the pod network does.
  tolerations: []
  podLabels: {}
  podAnnotations: {}

# The API server's address. Set it in clusters where the Service `kubernetes` does not work until the pod
# network does.
apiServer:
  host: ""
  port: 6443

# The ValidatingAdmissionPolicies that confine each agent to its node, and the controller to its own fields.
confinement:
  enabled: true

# The MutatingAdmissionPolicy that makes pods request berth.dev/ip.
scheduling:
  enabled: false
  # The policy's API version, v1 or v1beta1. When empty, the one that the cluster serves.
  apiVersion: ""
  # Use these selectors to exclude pods that run on nodes without berth.
  namespaceSelector: {}
  objectSelector: {}

metrics:
  # Serve /metrics on each node's address.
  enabled: true
  port: 9743
  # Create a PodMonitor for the Prometheus operator.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
