# The chart narrows each `job` matcher to its own release, so every rule needs one.
groups:
  - name: sglang-spec
    rules:
      # A target whose lookups hang has no drafter_up series, so this starts from the targets:
      # only they count missed deadlines.
      - alert: SglangSpecNoDrafter
        expr: |
          count by (namespace, job, instance) (sglang_spec_missed_deadlines_total{job=~".+"})
          unless on (namespace, job, instance) sglang_spec_drafter_up == 1
          unless on (namespace, job, instance) sglang_spec_state{state="paused"} == 1
          unless on (namespace, job, instance) sglang_spec_drafter_addresses == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The target {{ $labels.job }} at {{ $labels.instance }} has no drafter."
          runbook_url: docs/monitoring.md#sglangspecnodrafter

      # Not the accepted share of verified tokens, which stays high because poor drafts are pruned.
      # The rate is 0 until a drafter is tried, and keeps its last value while one is paused.
      - alert: SglangSpecAcceptanceCollapsed
        expr: |
          max by (namespace, job, instance, drafter) (
            sglang_spec_hit_rate{job=~".+"} > 0 < 0.3 and sglang_spec_drafter_up == 1
            unless sglang_spec_drafter_paused == 1
          )
          and on (namespace, job, instance)
          sum by (namespace, job, instance) (rate(sglang_spec_rounds_total[5m])) > 0.1
          unless on (namespace, job, instance) sglang_spec_state{state="paused"} == 1
          unless on (namespace, job, instance) sglang_spec_drafter_addresses == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            The drafter {{ $labels.drafter }} guesses {{ $value | humanizePercentage }} of the
            tokens of {{ $labels.job }}.
          runbook_url: docs/monitoring.md#sglangspecacceptancecollapsed

      # The estimate keeps its last value on an idle server, and is only a forecast in shadow.
      - alert: SglangSpecSpeculationLosing
        expr: |
          max by (namespace, job, instance) (avg_over_time(sglang_spec_speedup{job=~".+"}[5m])) < 0.95
          and on (namespace, job, instance)
          sum by (namespace, job, instance) (rate(sglang_spec_rounds_total[5m])) > 0.1
          and on (namespace, job, instance) sglang_spec_state{state="on"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            The target {{ $labels.job }} at {{ $labels.instance }} decodes at
            {{ $value | humanizePercentage }} of its plain speed.
          runbook_url: docs/monitoring.md#sglangspecspeculationlosing

      # With very few users, one draft step that they had to wait for would swing the share.
      - alert: SglangSpecTenantsSlowed
        expr: |
          sum by (namespace, job, instance) (
            rate(sglang_spec_tenant_seconds_total{job=~".+", kind="added"}[5m])
          )
          / (
            sum by (namespace, job, instance) (
              rate(sglang_spec_tenant_seconds_total{kind="own"}[5m])
            ) > 0.01
          )
          > max by (namespace, job, instance) (sglang_spec_tenant_slowdown_limit)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Drafting slows the users of {{ $labels.job }} at {{ $labels.instance }} by
            {{ $value | humanizePercentage }}, which is over its limit.
          runbook_url: docs/monitoring.md#sglangspectenantsslowed

      # A server survives an error in the plugin, so nothing else would show one.
      - alert: SglangSpecErrors
        expr: |
          sum by (namespace, job, instance) (increase(sglang_spec_errors_total{job=~".+"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The plugin has met an error in {{ $labels.job }} at {{ $labels.instance }}."
          runbook_url: docs/monitoring.md#sglangspecerrors
