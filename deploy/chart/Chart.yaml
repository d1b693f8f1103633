apiVersion: v2
name: berth
description: Pod addresses, masquerade and eBPF forwarding for Kubernetes nodes
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [cni, ipam, masquerade, ebpf]
annotations:
  artifacthub.io/license: MIT OR Apache-2.0
