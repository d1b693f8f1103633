apiVersion: v2
name: berth
description: Pod addresses, masquerade and eBPF forwarding for Kubernetes nodes
type: application
version: 0.1.0
appVersion: 0.1.0
# Without the -0, a vendor's version such as v1.33.1-eks-1234 would count as a pre-release and be refused.
kubeVersion: ">=1.33.0-0"
keywords: [cni, ipam, masquerade, ebpf]
annotations:
  artifacthub.io/license: MIT OR Apache-2.0
