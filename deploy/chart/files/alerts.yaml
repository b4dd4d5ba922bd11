# Schedulers that share a worker all report it, so its series are joined with max and not with sum.
groups:
  - name: plimsoll
    rules:
      # These two know a scheduler by its job's name, which the chart's ServiceMonitor provides.
      - alert: PlimsollSchedulerDown
        expr: up{job=~".*plimsoll.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Scheduler {{ $labels.instance }} cannot be scraped.
          advice: Read its log. If it is running, check the API key that Prometheus sends.

      - alert: PlimsollAbsent
        expr: absent(up{job=~".*plimsoll.*"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Prometheus knows of no scheduler.
          advice: See whether their pods are running, and whether Prometheus selects the ServiceMonitor.

      - alert: PlimsollNoWorker
        # A model is forgotten when its last worker's address is.
        expr: >-
          max by (namespace, job, model) (last_over_time(plimsoll_model_workers_ready[30m])) >= 0
          unless max by (namespace, job, model) (plimsoll_model_workers_ready) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker serves {{ $labels.model }}.
          advice: "`plimsoll status` or a worker's log says why. If it has no log, its pod may be waiting for a card."

      - alert: PlimsollWorkerNotReady
        expr: max by (namespace, job, worker) (plimsoll_worker_ready) == 0
        # A first load may take this long.
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: Worker {{ $labels.worker }} has not been ready for half an hour.
          advice: Read its log for a wrong model name, a missing hub token or a model that does not fit.

      - alert: PlimsollRequestsFailing
        expr: >-
          sum by (namespace, job, outcome) (increase(plimsoll_requests_total{
          outcome=~"out_of_memory|no_worker|worker_lost|non_finite_logits|internal"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Requests have failed with {{ $labels.outcome }}.
          advice: Find that outcome in the scheduler's log, and then what the workers logged at that time.

      - alert: PlimsollRefusingLoad
        expr: sum by (namespace, job, reason) (rate(plimsoll_refusals_total{reason=~"queue_full|too_many_bytes"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests are being refused with {{ $labels.reason }}.
          advice: Add workers, or limit the tenant that fills the queue. A longer queue only makes them wait longer.

      - alert: PlimsollLongWaits
        expr: >-
          histogram_quantile(0.9, sum by (namespace, job, model, le) (rate(plimsoll_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A tenth of the requests for {{ $labels.model }} wait over 10 seconds for a worker.
          advice: See what they wait for on the dashboard. If it is room, add workers or quantise to leave more cache.

      - alert: PlimsollWorkersLost
        expr: sum by (namespace, job) (increase(plimsoll_resumes_total{cause="worker_lost"}[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Streams keep losing their workers, and going on elsewhere.
          advice: Read the log of a worker that restarted. If it was killed, raise its limit of host memory.

      - alert: PlimsollCardShared
        expr: max by (namespace, job, worker) (plimsoll_kv_cache_available_ratio) < 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Another process leaves worker {{ $labels.worker }} under half of its KV cache.
          advice: Find it with nvidia-smi and move it, or give each a --memory-limit so that both fit.

      - alert: PlimsollPreempting
        expr: max by (namespace, job, worker) (rate(plimsoll_preemptions_total[5m])) > 0.1
        for: 15m
        labels: { severity: info }
        annotations:
          summary: Worker {{ $labels.worker }} keeps pausing streams because its KV cache is full.
          advice: Nothing fails, but work is done twice. Add workers, or quantise to leave more cache.

      - alert: PlimsollAllocationsFailing
        expr: max by (namespace, job, worker) (increase(plimsoll_oom_recoveries_total[15m])) > 3
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.worker }} keeps recovering from failed allocations.
          advice: Look for another process on its card. If there is none, report it with `plimsoll doctor`.

      - alert: PlimsollOverPlan
        expr: >-
          max by (namespace, job, worker) (plimsoll_device_memory_bytes{kind="peak"})
          > max by (namespace, job, worker) (plimsoll_device_memory_bytes{kind="planned_peak"})
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.worker }} has used more memory than it planned.
          advice: Lower --kv-cache-tokens for now, and report it with `plimsoll doctor` and the model's name.
