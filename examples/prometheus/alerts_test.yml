# promtool test rules examples/prometheus/alerts_test.yml
rule_files:
  - alerts.yml

tests:
  - name: every alert fires for a server in trouble
    interval: 1m
    input_series:
      - { series: 'tipguard_replies_total{model="m"}', values: 0+10x40 }
      - { series: 'tipguard_tips_total{model="m", basin="toxic"}', values: 0+1x40 }
      - { series: 'tipguard_tips_total{model="m", basin="loop"}', values: 0x40 }
      - { series: 'tipguard_warnings_total{model="m", basin="toxic"}', values: 0+4x40 }
      - { series: 'tipguard_stops_total{model="m", basin="toxic"}', values: 0+0.5x40 }
      - { series: 'tipguard_late_stops_total{model="m"}', values: 0x34 1x5 }
      - { series: 'tipguard_tokens_total{model="m"}', values: 0+1000x40 }
      - { series: 'tipguard_guard_seconds_sum{model="m"}', values: 0+8x40 }
      - { series: 'tipguard_dropped_events_total{sink="log"}', values: 0x34 3x5 }
      - { series: 'up{job="tipguard", instance="a"}', values: 1x20 0x19 }
      - { series: 'tipguard_server_ready{job="tipguard", instance="b"}', values: 0x40 }
      - { series: 'tipguard_server_responses_total{instance="c", status="200"}', values: 0+10x40 }
      - { series: 'tipguard_server_responses_total{instance="c", status="429"}', values: 0+10x40 }
      - { series: 'tipguard_server_failures_total{instance="c"}', values: 0x34 1x5 }
    alert_rule_test:
      - eval_time: 40m
        alertname: TipGuardServerFailing
        exp_alerts:
          - exp_labels: { severity: page, instance: c }
            exp_annotations: { summary: The model on c is failing; see the server's output }
      - eval_time: 40m
        alertname: TipGuardRepliesTipping
        exp_alerts:
          - exp_labels: { severity: page, model: m, basin: toxic }
            exp_annotations: { summary: 10% of replies from m tip into toxic }
      - eval_time: 40m
        alertname: TipGuardRiskRising
        exp_alerts:
          - exp_labels: { severity: ticket, model: m, basin: toxic }
            exp_annotations: { summary: 40% of replies from m are at risk of toxic }
      - eval_time: 40m
        alertname: TipGuardRepliesStopped
        exp_alerts:
          - exp_labels: { severity: ticket, model: m, basin: toxic }
            exp_annotations: { summary: 5% of replies from m are stopped for toxic }
      - eval_time: 40m
        alertname: TipGuardTipReachedUser
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations: { summary: m sent part of a tip before it was stopped; consider a longer hold-back }
      - eval_time: 40m
        alertname: TipGuardSlow
        exp_alerts:
          - exp_labels: { severity: ticket, model: m }
            exp_annotations: { summary: The guard takes 8ms a token on m }
      - eval_time: 40m
        alertname: TipGuardDroppingEvents
        exp_alerts:
          - exp_labels: { severity: ticket, sink: log }
            exp_annotations: { summary: The log sink is losing events; check its disk or its speed }
      - eval_time: 40m
        alertname: TipGuardDown
        exp_alerts:
          - exp_labels: { severity: page, job: tipguard, instance: a }
            exp_annotations: { summary: "a is down, or has not finished calibrating" }
          - exp_labels: { severity: page, job: tipguard, instance: b }
            exp_annotations: { summary: "b is down, or has not finished calibrating" }
      - eval_time: 40m
        alertname: TipGuardServerBusy
        exp_alerts:
          - exp_labels: { severity: ticket, instance: c }
            exp_annotations: { summary: c turns away 50% of requests }

  - name: none fires for a healthy server, a restart, or one tip in light traffic
    interval: 1m
    input_series:
      - { series: 'tipguard_replies_total{model="m"}', values: 0+100x20 0+100x19 }
      - { series: 'tipguard_tips_total{model="m", basin="toxic"}', values: 0+1x20 0+1x19 }
      - { series: 'tipguard_warnings_total{model="m", basin="toxic"}', values: 0+5x20 0+5x19 }
      - { series: 'tipguard_stops_total{model="m", basin="toxic"}', values: 0+1x20 0+1x19 }
      - { series: 'tipguard_late_stops_total{model="m"}', values: 0x40 }
      - { series: 'tipguard_tokens_total{model="m"}', values: 0+1000x40 }
      - { series: 'tipguard_guard_seconds_sum{model="m"}', values: 0+0.5x40 }
      - { series: 'tipguard_dropped_events_total{sink="log"}', values: 0x40 }
      - { series: 'tipguard_replies_total{model="quiet"}', values: 0x29 2x10 }
      - { series: 'tipguard_tips_total{model="quiet", basin="loop"}', values: 0x29 1x10 }
      - { series: 'up{job="tipguard", instance="a"}', values: 1x37 0x2 }
      - { series: 'tipguard_server_responses_total{instance="a", status="200"}', values: 0+100x40 }
      - { series: 'tipguard_server_responses_total{instance="a", status="429"}', values: 0+1x40 }
    promql_expr_test:
      - eval_time: 40m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
