# For `promtool test rules`. Each instance is named for its case.
# An alert that is not listed must not fire.
rule_files: [../../deploy/chart/files/alerts.yaml]

tests:
  - name: a target that lost its drafters, or never found one, and no other
    interval: 1m
    input_series:
      - series: sglang_spec_missed_deadlines_total{job="j", instance="lost"}
        values: 0x30
      - series: sglang_spec_drafter_up{job="j", instance="lost", drafter="a"}
        values: 1x9 0x9 1x10
      - series: sglang_spec_missed_deadlines_total{job="j", instance="unresolved"}
        values: 0x30
      - series: sglang_spec_missed_deadlines_total{job="j", instance="one-left"}
        values: 0x30
      - series: sglang_spec_drafter_up{job="j", instance="one-left", drafter="a"}
        values: 0x30
      - series: sglang_spec_drafter_up{job="j", instance="one-left", drafter="b"}
        values: 1x30
      - series: sglang_spec_missed_deadlines_total{job="j", instance="paused"}
        values: 0x30
      - series: sglang_spec_state{job="j", instance="paused", state="paused"}
        values: 1x30
      - series: sglang_spec_state{job="j", instance="lost", state="paused"}
        values: 0x30
      - series: sglang_spec_missed_deadlines_total{job="j", instance="only-a-head"}
        values: 0x30
      - series: sglang_spec_drafter_addresses{job="j", instance="only-a-head"}
        values: 0x30
      - series: sglang_spec_drafter_addresses{job="j", instance="unresolved"}
        values: 1x30
      - series: sglang_spec_state{job="j", instance="a-drafter", state="on"}
        values: 1x30
    alert_rule_test:
      - alertname: SglangSpecNoDrafter
        eval_time: 4m
        exp_alerts: []
      - alertname: SglangSpecNoDrafter
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: lost}
            exp_annotations:
              summary: The target j at lost has no drafter.
              runbook_url: docs/monitoring.md#sglangspecnodrafter
          - exp_labels: {severity: warning, job: j, instance: unresolved}
            exp_annotations:
              summary: The target j at unresolved has no drafter.
              runbook_url: docs/monitoring.md#sglangspecnodrafter
      - alertname: SglangSpecNoDrafter
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: unresolved}
            exp_annotations:
              summary: The target j at unresolved has no drafter.
              runbook_url: docs/monitoring.md#sglangspecnodrafter

  - name: a drafter that guesses badly, while it is up and the target is at work
    interval: 1m
    input_series:
      - series: sglang_spec_hit_rate{job="j", instance="poor", drafter="a"}
        values: 0.7x4 0.1x25 0.7x9
      - series: sglang_spec_drafter_up{job="j", instance="poor", drafter="a"}
        values: 1x40
      - series: sglang_spec_drafter_paused{job="j", instance="poor", drafter="a"}
        values: 0x40
      - series: sglang_spec_rounds_total{job="j", instance="poor", mode="plain"}
        values: 0+600x40
      - series: sglang_spec_hit_rate{job="j", instance="fair", drafter="a"}
        values: 0.35x40
      - series: sglang_spec_drafter_up{job="j", instance="fair", drafter="a"}
        values: 1x40
      - series: sglang_spec_rounds_total{job="j", instance="fair", mode="plain"}
        values: 0+600x40
      - series: sglang_spec_hit_rate{job="j", instance="gone", drafter="a"}
        values: 0.1x40
      - series: sglang_spec_drafter_up{job="j", instance="gone", drafter="a"}
        values: 0x40
      - series: sglang_spec_rounds_total{job="j", instance="gone", mode="plain"}
        values: 0+600x40
      - series: sglang_spec_hit_rate{job="j", instance="untried", drafter="a"}
        values: 0x40
      - series: sglang_spec_drafter_up{job="j", instance="untried", drafter="a"}
        values: 1x40
      - series: sglang_spec_rounds_total{job="j", instance="untried", mode="plain"}
        values: 0+600x40
      - series: sglang_spec_hit_rate{job="j", instance="drafter-paused", drafter="a"}
        values: 0.1x40
      - series: sglang_spec_drafter_up{job="j", instance="drafter-paused", drafter="a"}
        values: 1x40
      - series: sglang_spec_drafter_paused{job="j", instance="drafter-paused", drafter="a"}
        values: 1x40
      - series: sglang_spec_rounds_total{job="j", instance="drafter-paused", mode="plain"}
        values: 0+600x40
      - series: sglang_spec_hit_rate{job="j", instance="idle", drafter="a"}
        values: 0.1x40
      - series: sglang_spec_drafter_up{job="j", instance="idle", drafter="a"}
        values: 1x40
      - series: sglang_spec_rounds_total{job="j", instance="idle", mode="plain"}
        values: 50x40
      - series: sglang_spec_hit_rate{job="j", instance="paused", drafter="a"}
        values: 0.1x40
      - series: sglang_spec_drafter_up{job="j", instance="paused", drafter="a"}
        values: 1x40
      - series: sglang_spec_rounds_total{job="j", instance="paused", mode="plain"}
        values: 0+600x40
      - series: sglang_spec_state{job="j", instance="paused", state="paused"}
        values: 1x40
    alert_rule_test:
      - alertname: SglangSpecAcceptanceCollapsed
        eval_time: 19m
        exp_alerts: []
      - alertname: SglangSpecAcceptanceCollapsed
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: poor, drafter: a}
            exp_annotations:
              summary: The drafter a guesses 10% of the tokens of j.
              runbook_url: docs/monitoring.md#sglangspecacceptancecollapsed
      - alertname: SglangSpecAcceptanceCollapsed
        eval_time: 35m
        exp_alerts: []

  - name: a target that is slower for speculating, and not one that breaks even
    interval: 1m
    input_series:
      - series: sglang_spec_speedup{job="j", instance="losing"}
        values: 0.75x25 1.5x14
      - series: sglang_spec_state{job="j", instance="losing", state="on"}
        values: 1x40
      - series: sglang_spec_rounds_total{job="j", instance="losing", mode="ordinary"}
        values: 0+600x40
      - series: sglang_spec_speedup{job="j", instance="even"}
        values: 0.99x40
      - series: sglang_spec_state{job="j", instance="even", state="on"}
        values: 1x40
      - series: sglang_spec_rounds_total{job="j", instance="even", mode="ordinary"}
        values: 0+600x40
      - series: sglang_spec_speedup{job="j", instance="idle"}
        values: 0.75x40
      - series: sglang_spec_state{job="j", instance="idle", state="on"}
        values: 1x40
      - series: sglang_spec_rounds_total{job="j", instance="idle", mode="ordinary"}
        values: 50x40
      - series: sglang_spec_speedup{job="j", instance="shadow"}
        values: 0.75x40
      - series: sglang_spec_state{job="j", instance="shadow", state="on"}
        values: 0x40
      - series: sglang_spec_rounds_total{job="j", instance="shadow", mode="ordinary"}
        values: 0+600x40
    alert_rule_test:
      - alertname: SglangSpecSpeculationLosing
        eval_time: 14m
        exp_alerts: []
      - alertname: SglangSpecSpeculationLosing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: losing}
            exp_annotations:
              summary: The target j at losing decodes at 75% of its plain speed.
              runbook_url: docs/monitoring.md#sglangspecspeculationlosing
      - alertname: SglangSpecSpeculationLosing
        eval_time: 35m
        exp_alerts: []

  - name: users who are slowed beyond their own server's limit
    interval: 1m
    input_series:
      - series: sglang_spec_tenant_seconds_total{job="j", instance="slowed", kind="own"}
        values: 0+30x30
      - series: sglang_spec_tenant_seconds_total{job="j", instance="slowed", kind="added"}
        values: 0+6x18 108x11
      - series: sglang_spec_tenant_slowdown_limit{job="j", instance="slowed"}
        values: 0.1x30
      - series: sglang_spec_tenant_seconds_total{job="j", instance="within", kind="own"}
        values: 0+30x30
      - series: sglang_spec_tenant_seconds_total{job="j", instance="within", kind="added"}
        values: 0+2x30
      - series: sglang_spec_tenant_slowdown_limit{job="j", instance="within"}
        values: 0.1x30
      - series: sglang_spec_tenant_seconds_total{job="j", instance="generous", kind="own"}
        values: 0+30x30
      - series: sglang_spec_tenant_seconds_total{job="j", instance="generous", kind="added"}
        values: 0+6x30
      - series: sglang_spec_tenant_slowdown_limit{job="j", instance="generous"}
        values: 0.5x30
      - series: sglang_spec_tenant_seconds_total{job="j", instance="nearly-idle", kind="own"}
        values: 0+0.1x30
      - series: sglang_spec_tenant_seconds_total{job="j", instance="nearly-idle", kind="added"}
        values: 0+0.1x30
      - series: sglang_spec_tenant_slowdown_limit{job="j", instance="nearly-idle"}
        values: 0.1x30
    alert_rule_test:
      - alertname: SglangSpecTenantsSlowed
        eval_time: 9m
        exp_alerts: []
      - alertname: SglangSpecTenantsSlowed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: slowed}
            exp_annotations:
              summary: Drafting slows the users of j at slowed by 20%, which is over its limit.
              runbook_url: docs/monitoring.md#sglangspectenantsslowed
      - alertname: SglangSpecTenantsSlowed
        eval_time: 28m
        exp_alerts: []

  - name: a server with a recent error, and not one with none or an old one
    interval: 1m
    input_series:
      - series: sglang_spec_errors_total{job="j", instance="erring"}
        values: 0x4 1x25
      - series: sglang_spec_errors_total{job="j", instance="sound"}
        values: 0x30
    alert_rule_test:
      - alertname: SglangSpecErrors
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: erring}
            exp_annotations:
              summary: The plugin has met an error in j at erring.
              runbook_url: docs/monitoring.md#sglangspecerrors
      - alertname: SglangSpecErrors
        eval_time: 25m
        exp_alerts: []

  # It was given drafters at first, so what it knew of one is still there.
  - name: a busy target that speculates only locally
    interval: 1m
    input_series:
      - series: sglang_spec_missed_deadlines_total{job="j", instance="local"}
        values: 0x40
      - series: sglang_spec_drafter_addresses{job="j", instance="local"}
        values: 0x40
      - series: sglang_spec_drafter_up{job="j", instance="local", drafter="a"}
        values: 1x20 0x19
      - series: sglang_spec_hit_rate{job="j", instance="local", drafter="a"}
        values: 0.1x40
      - series: sglang_spec_rounds_total{job="j", instance="local", mode="plain"}
        values: 0+600x40
      - series: sglang_spec_speedup{job="j", instance="local"}
        values: 0.99x40
      - series: sglang_spec_state{job="j", instance="local", state="on"}
        values: 1x40
      - series: sglang_spec_errors_total{job="j", instance="local"}
        values: 0x40
    promql_expr_test:
      - {expr: ALERTS, eval_time: 19m, exp_samples: []}
      - {expr: ALERTS, eval_time: 39m, exp_samples: []}
