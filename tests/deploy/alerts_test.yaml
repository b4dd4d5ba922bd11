# For `promtool test rules`. Each case has a healthy series beside the one that must fire.
rule_files: [../../deploy/chart/files/alerts.yaml]

tests:
  - name: a scheduler that is down, beside another program
    interval: 1m
    input_series:
      - { series: 'up{job="plimsoll", instance="a"}', values: 0x10 }
      - { series: 'up{job="plimsoll", instance="b"}', values: 1x10 }
      - { series: 'up{job="other"}', values: 0x10 }
    promql_expr_test:
      - { expr: &firing 'ALERTS{alertstate="firing"}', eval_time: 1m, exp_samples: [] }
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: 'ALERTS{alertname="PlimsollSchedulerDown", alertstate="firing", severity="critical", job="plimsoll", instance="a"}', value: 1 }

  - name: every scheduler gone
    interval: 1m
    input_series:
      - { series: 'up{job="plimsoll"}', values: 1 stale }
      - { series: 'up{job="other"}', values: 1x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: 'ALERTS{alertname="PlimsollAbsent", alertstate="firing", severity="critical"}', value: 1 }

  - name: models that lost their workers, and a worker that never loads
    interval: 1m
    input_series:
      - &scraped { series: 'up{job="plimsoll"}', values: 1x40 }
      - { series: 'plimsoll_model_workers_ready{model="lost"}', values: 1 0x40 }
      - { series: 'plimsoll_model_workers_ready{model="forgotten"}', values: 1 stale }
      - { series: 'plimsoll_model_workers_ready{model="fine"}', values: 1x40 }
      - { series: 'plimsoll_worker_ready{worker="never"}', values: 0x40 }
      - { series: 'plimsoll_worker_ready{worker="slow"}', values: 0x20 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - &lost { labels: 'ALERTS{alertname="PlimsollNoWorker", alertstate="firing", severity="critical", model="lost"}', value: 1 }
          - { labels: 'ALERTS{alertname="PlimsollNoWorker", alertstate="firing", severity="critical", model="forgotten"}', value: 1 }
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - *lost
          - { labels: 'ALERTS{alertname="PlimsollWorkerNotReady", alertstate="firing", severity="critical", worker="never"}', value: 1 }

  - name: failures and overload, beside the mistakes of clients
    interval: 1m
    input_series:
      - *scraped
      - { series: 'plimsoll_requests_total{outcome="internal"}', values: 0x10 1x30 }
      - { series: 'plimsoll_requests_total{outcome="invalid_field"}', values: 0+9x40 }
      - { series: 'plimsoll_refusals_total{reason="queue_full"}', values: 0+9x15 135x25 }
      - { series: 'plimsoll_refusals_total{reason="rate_limited"}', values: 0+9x40 }
    promql_expr_test:
      - { expr: *firing, eval_time: 8m, exp_samples: [] }
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: 'ALERTS{alertname="PlimsollRequestsFailing", alertstate="firing", severity="warning", outcome="internal"}', value: 1 }
          - { labels: 'ALERTS{alertname="PlimsollRefusingLoad", alertstate="firing", severity="warning", reason="queue_full"}', value: 1 }
      - { expr: *firing, eval_time: 30m, exp_samples: [] }

  - name: long waits
    interval: 1m
    input_series:
      - *scraped
      - { series: 'plimsoll_queue_wait_seconds_bucket{model="slow", le="10"}', values: 0+80x20 }
      - { series: 'plimsoll_queue_wait_seconds_bucket{model="fast", le="10"}', values: 0+95x20 }
      - { series: 'plimsoll_queue_wait_seconds_bucket{model="slow", le="30"}', values: 0+100x20 }
      - { series: 'plimsoll_queue_wait_seconds_bucket{model="fast", le="30"}', values: 0+100x20 }
      - { series: 'plimsoll_queue_wait_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20 }
      - { series: 'plimsoll_queue_wait_seconds_bucket{model="fast", le="+Inf"}', values: 0+100x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: 'ALERTS{alertname="PlimsollLongWaits", alertstate="firing", severity="warning", model="slow"}', value: 1 }

  - name: repeated losses, beside one loss and a rollout
    interval: 1m
    input_series:
      - *scraped
      - { series: 'plimsoll_resumes_total{job="often", cause="worker_lost"}', values: 0+1x30 }
      - { series: 'plimsoll_resumes_total{job="once", cause="worker_lost"}', values: 0x12 50x18 }
      - { series: 'plimsoll_resumes_total{job="once", cause="handed_back"}', values: 0+9x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: 'ALERTS{alertname="PlimsollWorkersLost", alertstate="firing", severity="warning", job="often"}', value: 1 }

  - name: a worker in trouble, beside a healthy one that two schedulers report
    interval: 1m
    input_series:
      - *scraped
      - { series: 'plimsoll_kv_cache_available_ratio{worker="ill"}', values: 0.3x20 }
      - { series: 'plimsoll_preemptions_total{worker="ill"}', values: 0+10x20 }
      - { series: 'plimsoll_oom_recoveries_total{worker="ill"}', values: 0+1x20 }
      - { series: 'plimsoll_device_memory_bytes{worker="ill", kind="peak"}', values: 101x20 }
      - { series: 'plimsoll_device_memory_bytes{worker="ill", kind="planned_peak"}', values: 100x20 }
      - { series: 'plimsoll_kv_cache_available_ratio{worker="well"}', values: 0.9x20 }
      - { series: 'plimsoll_preemptions_total{worker="well", instance="a"}', values: 0+4x20 }
      - { series: 'plimsoll_preemptions_total{worker="well", instance="b"}', values: 0+4x20 }
      - { series: 'plimsoll_oom_recoveries_total{worker="well", instance="a"}', values: 0x10 2x10 }
      - { series: 'plimsoll_oom_recoveries_total{worker="well", instance="b"}', values: 0x10 2x10 }
      - { series: 'plimsoll_device_memory_bytes{worker="well", kind="peak"}', values: 100x20 }
      - { series: 'plimsoll_device_memory_bytes{worker="well", kind="planned_peak"}', values: 100x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: 'ALERTS{alertname="PlimsollCardShared", alertstate="firing", severity="warning", worker="ill"}', value: 1 }
          - { labels: 'ALERTS{alertname="PlimsollPreempting", alertstate="firing", severity="info", worker="ill"}', value: 1 }
          - { labels: 'ALERTS{alertname="PlimsollAllocationsFailing", alertstate="firing", severity="warning", worker="ill"}', value: 1 }
          - { labels: 'ALERTS{alertname="PlimsollOverPlan", alertstate="firing", severity="warning", worker="ill"}', value: 1 }
