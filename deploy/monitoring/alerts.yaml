# Prometheus rules for berth's agents and its controller. docs/monitoring.md says how to load them.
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

  - alert: BerthPeersUnreachable
    expr: max without (reason) (berth_condition{condition="PeersReachable", reason!="Disabled", reason!="Unsupported"}) == 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: Pods on {{ or $labels.node $labels.instance }} cannot reach those of another node
      description: "`berth status` on the node names the other node, the likely cause and the fix."

  - alert: BerthLosingTraffic
    expr: berth_faults > 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: Some traffic of the pods on {{ or $labels.node $labels.instance }} is lost
      description: A firewall, a dead snatAddresses entry or a full conntrack table is the usual cause. Run `berth doctor` on the node.

  - alert: BerthNetworkPolicyNotEnforced
    expr: max without (reason) (berth_condition{condition="NetworkPolicy", reason!="Disabled"}) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: Network policy is not enforced as written on {{ or $labels.node $labels.instance }}
      description: A missing right, kube-proxy's IPVS mode or an unsupported rule is the usual cause. `berth status` says which.

  - alert: BerthAPIDisconnected
    expr: max without (reason) (berth_condition{condition="APIConnected"}) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: berth has lost the API server on {{ or $labels.node $labels.instance }}
      description: Running pods keep their network, but the node learns of no new node, claim or config. `berth status` says why.

  - alert: BerthOutOfPorts
    # Two packets that race can cause one such failure with ports to spare.
    expr: increase(berth_nat_failures_total[10m]) > 10
    for: 1m
    labels: {severity: warning}
    annotations:
      summary: Masquerade runs out of ports on {{ or $labels.node $labels.instance }}
      description: New connections are dropped. Widen --to-ports, or open fewer connections to one address and port.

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

  - alert: BerthNoController
    expr: |
      max by (job) (last_over_time(berth_controller_build_info[1d]))
        unless max by (job) (berth_controller_synced) == 1
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: No berth controller is at work
      description: No claim is bound, and no node gets another block. Read the log of berth-controller.

  - alert: BerthEgressNotProgrammed
    expr: max by (job, policy) (berth_egress_policy_programmed) == 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: The EgressPolicy {{ $labels.policy }} is not Programmed
      description: Its flows may be dropped, or have another source. Run `kubectl describe egresspolicy {{ $labels.policy }}`.

  - alert: BerthPoolNearlyFull
    # By pool, so that a change of leader does not restart the wait.
    expr: max by (job, pool) (berth_pool_used / berth_pool_capacity and berth_pool_ready == 1) >= 0.8
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The IPPool {{ $labels.pool }} is {{ $value | humanizePercentage }} used
      description: Add an IPPool for its class, or free addresses. `berth inventory` shows who has them.

  - alert: BerthPoolRunningOut
    # A pool's first hour shows no pace.
    expr: |
      predict_linear(max by (job, pool) (berth_pool_used)[6h:1m], 86400)
        >= max by (job, pool) (berth_pool_capacity and berth_pool_ready == 1)
        and max by (job, pool) (berth_pool_used offset 1h)
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The IPPool {{ $labels.pool }} will be full within a day
      description: That is at the pace of the last six hours. Add an IPPool for its class.
