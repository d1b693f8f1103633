# Prometheus rules for berth's agents. docs/monitoring.md says how to load them.
groups:
- name: berth
  rules:
  - alert: BerthAgentDown
    # A target that has served berth's metrics, whatever its job is called.
    expr: up == 0 and on (job, instance) last_over_time(berth_build_info[1d])
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: berth does not answer on {{ or $labels.node $labels.instance }}
      description: Running pods keep their network, but no pod can start there. Read the log of the agent's pod.

  - alert: BerthAgentNotReady
    expr: berth_ready == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: berth is not ready on {{ or $labels.node $labels.instance }}
      description: New pods may fail to start there. Run `berth doctor` on the node.

  - alert: BerthNotProgrammed
    # Without the reason, so that a change of reason does not restart the wait.
    expr: max without (reason) (berth_condition{condition="Programmed"}) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: The kernel lacks part of berth's network on {{ or $labels.node $labels.instance }}
      description: Some traffic may be lost. `berth status` on the node names the fault.

  - alert: BerthCannotAllocate
    expr: max without (reason) (berth_condition{condition="Allocated"}) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: berth can give out no address on {{ or $labels.node $labels.instance }}
      description: The node has no block, its blocks are full, or its store cannot be written. `berth status` says which.

  - alert: BerthAddressesLow
    # A node that takes blocks on demand is meant to be nearly full.
    expr: |
      sum by (job, family) (berth_addresses_free unless on (job, instance) berth_blocks_on_demand == 1)
        / sum by (job, family) (berth_addresses_free + berth_addresses_used unless on (job, instance) berth_blocks_on_demand == 1)
        < 0.1
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: Only {{ $value | humanizePercentage }} of the nodes' {{ $labels.family }} addresses are free
      description: Add nodes or node blocks. `berth plan` sizes the ranges.

  - alert: BerthPolicyRefused
    expr: max without (reason) (berth_condition{condition="PolicyValid"}) == 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: The masquerade config is not in force on {{ or $labels.node $labels.instance }}
      description: The last good policy stays. `berth check-config` names the line at fault.

  - alert: BerthFastPathDown
    expr: max without (reason) (berth_condition{condition="FastPath", reason!="Disabled"}) == 0
    for: 30m
    labels: {severity: info}
    annotations:
      summary: The fast path does not run on {{ or $labels.node $labels.instance }}
      description: Traffic flows through nftables, at a higher cost in CPU. `berth status` says why.

  - alert: BerthCallsFailing
    expr: sum without (reason) (increase(berth_cni_errors_total[5m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.verb }} keeps failing on {{ or $labels.node $labels.instance }}"
      description: Pods cannot start or end. Their Events and `berth status` give the cause.

  - alert: BerthAddSlow
    # The median, since an ADD that waits for a claim or a block is slow by design.
    expr: histogram_quantile(0.5, rate(berth_cni_duration_seconds_bucket{verb="ADD"}[10m])) > 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Half of all ADDs take over a second on {{ or $labels.node $labels.instance }}
      description: Look at the disk that holds the state folder, and at pods that wait for a claim or a block.

  - alert: BerthKeepsRepairing
    expr: increase(berth_repairs_total[10m]) > 5
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Something keeps undoing berth's work ({{ $labels.kind }}) on {{ or $labels.node $labels.instance }}
      description: A network manager or a firewall is the usual cause. Run `berth doctor` on the node.

  - alert: BerthDroppingPackets
    # A few untranslatable packets follow the end of many a connection.
    expr: rate(berth_dropped_packets_total{reason!="untranslatable"}[5m]) > 0.1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: berth drops packets ({{ $labels.reason }}) on {{ or $labels.node $labels.instance }}
      description: A sender uses an address or a tunnel that is not its own, or the node is short of memory.
