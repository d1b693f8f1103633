# For `promtool test rules`. In each case a has the fault, and b has something like it that must not alert.
rule_files: [../../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
- interval: 1m
  input_series:
  - {series: 'up{instance="a"}', values: 1 0x40}
  - {series: 'berth_build_info{instance="a", version="1"}', values: 1 stale}
  - {series: 'up{instance="b"}', values: 0x41}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 8m
    exp_samples:
    - {labels: '{alertname="BerthAgentDown", instance="a", severity="critical"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_ready{instance="a"}', values: 0x10}
  - {series: 'berth_ready{instance="b"}', values: 1x5 0x4}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 8m
    exp_samples:
    - {labels: '{alertname="BerthAgentNotReady", instance="a", severity="critical"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_condition{instance="a", condition="Programmed", reason="Drifted"}', values: 0x3 stale}
  - {series: 'berth_condition{instance="a", condition="Programmed", reason="Contested"}', values: _x4 0x9}
  - {series: 'berth_condition{instance="b", condition="Programmed", reason="InSync"}', values: 1x10}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 6m
    exp_samples:
    - {labels: '{alertname="BerthNotProgrammed", instance="a", condition="Programmed", severity="critical"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_condition{instance="a", condition="Allocated", reason="BlockFull"}', values: 0x20}
  - {series: 'berth_condition{instance="b", condition="Allocated", reason="AddressesFree"}', values: 1x20}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 16m
    exp_samples:
    - {labels: '{alertname="BerthCannotAllocate", instance="a", condition="Allocated", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_addresses_used{instance="a", family="IPv4"}', values: 250x40}
  - {series: 'berth_addresses_free{instance="a", family="IPv4"}', values: 4x40}
  - {series: 'berth_addresses_used{instance="b", family="IPv6"}', values: 250x40}
  - {series: 'berth_addresses_free{instance="b", family="IPv6"}', values: 4x40}
  - {series: 'berth_blocks_on_demand{instance="b"}', values: 1x40}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 31m
    exp_samples:
    - {labels: '{alertname="BerthAddressesLow", family="IPv4", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_condition{instance="a", condition="PolicyValid", reason="Invalid"}', values: 0x20}
  - {series: 'berth_condition{instance="b", condition="PolicyValid", reason="Defaults"}', values: 1x20}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 11m
    exp_samples:
    - {labels: '{alertname="BerthPolicyRefused", instance="a", condition="PolicyValid", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_condition{instance="a", condition="FastPath", reason="Unsupported"}', values: 0x40}
  - {series: 'berth_condition{instance="b", condition="FastPath", reason="Disabled"}', values: 0x40}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 31m
    exp_samples:
    - {labels: '{alertname="BerthFastPathDown", instance="a", condition="FastPath", severity="info"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_cni_errors_total{instance="a", verb="ADD", reason="full"}', values: 0+1x20}
  - {series: 'berth_cni_errors_total{instance="b", verb="ADD", reason="try_later"}', values: 0 9x20}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 18m
    exp_samples:
    - {labels: '{alertname="BerthCallsFailing", instance="a", verb="ADD", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_cni_duration_seconds_bucket{instance="a", verb="ADD", le="1.0"}', values: 0+1x20}
  - {series: 'berth_cni_duration_seconds_bucket{instance="a", verb="ADD", le="5.0"}', values: 0+9x20}
  - {series: 'berth_cni_duration_seconds_bucket{instance="a", verb="ADD", le="+Inf"}', values: 0+9x20}
  - {series: 'berth_cni_duration_seconds_bucket{instance="b", verb="ADD", le="1.0"}', values: 0+8x20}
  - {series: 'berth_cni_duration_seconds_bucket{instance="b", verb="ADD", le="5.0"}', values: 0+9x20}
  - {series: 'berth_cni_duration_seconds_bucket{instance="b", verb="ADD", le="+Inf"}', values: 0+9x20}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 18m
    exp_samples:
    - {labels: '{alertname="BerthAddSlow", instance="a", verb="ADD", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_repairs_total{instance="a", kind="route"}', values: 0+2x30}
  - {series: 'berth_repairs_total{instance="b", kind="route"}', values: 0 250x30}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 22m
    exp_samples:
    - {labels: '{alertname="BerthKeepsRepairing", instance="a", kind="route", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_dropped_packets_total{instance="a", reason="forged_source"}', values: 0+60x20}
  - {series: 'berth_dropped_packets_total{instance="b", reason="untranslatable"}', values: 0+60x20}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 18m
    exp_samples:
    - {labels: '{alertname="BerthDroppingPackets", instance="a", reason="forged_source", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_condition{instance="a", condition="PeersReachable", reason="TunnelBlocked"}', values: 0x10}
  - {series: 'berth_condition{instance="b", condition="PeersReachable", reason="Unsupported"}', values: 0x10}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 3m
    exp_samples:
    - {labels: '{alertname="BerthPeersUnreachable", instance="a", condition="PeersReachable", severity="critical"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_condition{instance="a", condition="NetworkPolicy", reason="Forbidden"}', values: 0x10}
  - {series: 'berth_condition{instance="b", condition="NetworkPolicy", reason="Disabled"}', values: 0x10}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 6m
    exp_samples:
    - {labels: '{alertname="BerthNetworkPolicyNotEnforced", instance="a", condition="NetworkPolicy", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_faults{instance="a"}', values: 1x10}
  - {series: 'berth_faults{instance="b"}', values: 0 0 0 1 0}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 3m
    exp_samples:
    - {labels: '{alertname="BerthLosingTraffic", instance="a", severity="critical"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_condition{instance="a", condition="APIConnected", reason="Disconnected"}', values: 0x10}
  - {series: 'berth_condition{instance="b", condition="APIConnected", reason="Disconnected"}', values: _x4 0x4}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 6m
    exp_samples:
    - {labels: '{alertname="BerthAPIDisconnected", instance="a", condition="APIConnected", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_nat_failures_total{instance="a"}', values: 0 0 136x10}
  - {series: 'berth_nat_failures_total{instance="b"}', values: 0 0 2x10}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 5m
    exp_samples:
    - {labels: '{alertname="BerthOutOfPorts", instance="a", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_controller_build_info{job="a", instance="1"}', values: 1 stale}
  - {series: 'berth_controller_synced{job="a", instance="1"}', values: 1 stale}
  - {series: 'berth_controller_build_info{job="b", instance="1"}', values: 1x10}
  - {series: 'berth_controller_synced{job="b", instance="1"}', values: 0x10}
  - {series: 'berth_controller_synced{job="b", instance="2"}', values: 1x10}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 7m
    exp_samples:
    - {labels: '{alertname="BerthNoController", job="a", severity="critical"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_pool_used{instance="c", pool="a"}', values: 80x2 stale}
  - {series: 'berth_pool_capacity{instance="c", pool="a"}', values: 100x2 stale}
  - {series: 'berth_pool_ready{instance="c", pool="a"}', values: 1x2 stale}
  - {series: 'berth_pool_used{instance="d", pool="a"}', values: _x3 80x9}
  - {series: 'berth_pool_capacity{instance="d", pool="a"}', values: _x3 100x9}
  - {series: 'berth_pool_ready{instance="d", pool="a"}', values: _x3 1x9}
  - {series: 'berth_pool_used{instance="c", pool="b"}', values: 79x10}
  - {series: 'berth_pool_capacity{instance="c", pool="b"}', values: 100x10}
  - {series: 'berth_pool_ready{instance="c", pool="b"}', values: 1x10}
  - {series: 'berth_pool_used{instance="c", pool="draining"}', values: 99x10}
  - {series: 'berth_pool_capacity{instance="c", pool="draining"}', values: 100x10}
  - {series: 'berth_pool_ready{instance="c", pool="draining"}', values: 0x10}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 6m
    exp_samples:
    - {labels: '{alertname="BerthPoolNearlyFull", pool="a", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_pool_used{instance="c", pool="a"}', values: 0+1x90}
  - {series: 'berth_pool_capacity{instance="c", pool="a"}', values: 1000x90}
  - {series: 'berth_pool_ready{instance="c", pool="a"}', values: 1x90}
  - {series: 'berth_pool_used{instance="c", pool="b"}', values: 0+1x90}
  - {series: 'berth_pool_capacity{instance="c", pool="b"}', values: 2000x90}
  - {series: 'berth_pool_ready{instance="c", pool="b"}', values: 1x90}
  - {series: 'berth_pool_used{instance="c", pool="new"}', values: _x40 0+2x50}
  - {series: 'berth_pool_capacity{instance="c", pool="new"}', values: _x40 1000x50}
  - {series: 'berth_pool_ready{instance="c", pool="new"}', values: _x40 1x50}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 80m
    exp_samples:
    - {labels: '{alertname="BerthPoolRunningOut", pool="a", severity="warning"}', value: 1}

- interval: 1m
  input_series:
  - {series: 'berth_egress_policy_programmed{instance="c", policy="lost"}', values: 1 0x4}
  - {series: 'berth_egress_policy_programmed{instance="c", policy="moved"}', values: 1 1 0 1 0}
  promql_expr_test:
  - expr: count without (alertstate) (ALERTS{alertstate="firing"})
    eval_time: 4m
    exp_samples:
    - {labels: '{alertname="BerthEgressNotProgrammed", policy="lost", severity="critical"}', value: 1}
