# Prometheus alert rules. Name the scrape job `disagg`, and give it one target for each server.
# On a server with several tenants, scrape with the admin key: a tenant gets only its own counts.
# The latency limits, 5 s and 0.25 s, are examples: set them to your own goals.
groups:
  - name: disagg
    rules:
      - alert: DisaggDown
        expr: up{job="disagg"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's key."

      - alert: DisaggNoWorkerReady
        expr: disagg_routers unless on (job, instance) disagg_worker_state{state="ready"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is ready, so requests wait and then fail. The log says why.

      - alert: DisaggRequestsFailing
        expr: |
          sum by (job, instance) (rate(disagg_requests_total{outcome="failed"}[5m]))
            / sum by (job, instance) (rate(disagg_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. The log has each one's reason."

      - alert: DisaggWorkerDown
        expr: max by (job, instance, worker) (disagg_worker_state{state=~"silent|dead"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is down, and has not been replaced."

      - alert: DisaggTransfersFailing
        expr: sum by (job, instance) (rate(disagg_worker_transfers_failed_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: KV transfers keep failing, so prompts are prefilled twice. Run `disagg doctor`.

      - alert: DisaggOverloaded
        expr: sum by (job, instance) (rate(disagg_http_errors_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep being refused with 429. Add workers, or raise max_open_choices.

      - alert: DisaggKVCacheFull
        expr: sum by (job, instance, worker) (rate(disagg_worker_preemptions_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps preempting. Give it more KV cache, or add workers."

      - alert: DisaggSlowTTFT
        expr: histogram_quantile(0.95, rate(disagg_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of first tokens are late. See whether queue or prefill is the long stage.

      - alert: DisaggSlowITL
        expr: histogram_quantile(0.99, rate(disagg_gap_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of tokens are late. Add generation workers, or lower itl_goal_ms.
