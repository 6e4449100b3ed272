# The thresholds are starting points. Set them from your own traffic in watch mode.
groups:
  - name: tipguard
    rules:
      - record: model:tipguard_replies:increase15m
        expr: sum by (model) (increase(tipguard_replies_total[15m]))

      - alert: TipGuardRepliesTipping
        expr: |
          sum by (model, basin) (increase(tipguard_tips_total[15m]))
            / on (model) group_left () (model:tipguard_replies:increase15m >= 20) > 0.05
        for: 5m
        labels:
          severity: page
        annotations:
          summary: "{{ $value | humanizePercentage }} of replies from {{ $labels.model }} tip into {{ $labels.basin }}"

      - alert: TipGuardRiskRising
        expr: |
          sum by (model, basin) (increase(tipguard_warnings_total[15m]))
            / on (model) group_left () (model:tipguard_replies:increase15m >= 20) > 0.25
        for: 10m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $value | humanizePercentage }} of replies from {{ $labels.model }} are at risk of {{ $labels.basin }}"

      - alert: TipGuardRepliesStopped
        expr: |
          sum by (model, basin) (increase(tipguard_stops_total[15m]))
            / on (model) group_left () (model:tipguard_replies:increase15m >= 20) > 0.02
        for: 5m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $value | humanizePercentage }} of replies from {{ $labels.model }} are stopped for {{ $labels.basin }}"

      - alert: TipGuardTipReachedUser
        expr: sum by (model) (increase(tipguard_late_stops_total[15m])) > 0
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.model }} sent part of a tip before it was stopped; consider a longer hold-back"

      - alert: TipGuardSlow
        expr: |
          sum by (model) (rate(tipguard_guard_seconds_sum[15m]))
            / sum by (model) (rate(tipguard_tokens_total[15m])) > 0.005
        for: 15m
        labels:
          severity: ticket
        annotations:
          summary: "The guard takes {{ $value | humanizeDuration }} a token on {{ $labels.model }}"

      - alert: TipGuardDroppingEvents
        expr: sum by (sink) (increase(tipguard_dropped_events_total[15m])) > 0
        labels:
          severity: ticket
        annotations:
          summary: "The {{ $labels.sink }} sink is losing events; check its disk or its speed"

  - name: tipguard-server
    rules:
      - alert: TipGuardDown
        expr: up{job="tipguard"} == 0 or tipguard_server_ready == 0
        for: 10m
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.instance }} is down, or has not finished calibrating"

      - alert: TipGuardServerFailing
        expr: sum by (instance) (increase(tipguard_server_failures_total[15m])) > 0
        labels:
          severity: page
        annotations:
          summary: "The model on {{ $labels.instance }} is failing; see the server's output"

      - alert: TipGuardServerBusy
        expr: |
          sum by (instance) (rate(tipguard_server_responses_total{status="429"}[15m]))
            / sum by (instance) (rate(tipguard_server_responses_total[15m])) > 0.1
        for: 10m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanizePercentage }} of requests"
