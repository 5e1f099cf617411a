# Prometheus rules, for gateways scraped as the job `baton`. Fit the thresholds to your objectives.
groups:
  - name: baton
    rules:
      - alert: BatonGatewayDown
        expr: up{job="baton"} == 0
        for: 2m
        annotations: { summary: "A gateway does not answer. Read its log." }
      - alert: BatonNoWorker
        expr: (sum(baton:worker_ready{job="baton"}) or vector(0)) == 0
        for: 1m
        annotations: { summary: "No worker is ready. Run baton doctor." }
      - alert: BatonServerErrors
        expr: sum(rate(baton:http_requests_total{job="baton", status=~"5..", route!="/ready"}[5m])) > 0
        for: 5m
        annotations: { summary: "Requests fail. Read the gateways' logs." }
      - alert: BatonOverloaded
        expr: sum(rate(baton:http_requests_total{job="baton", status="429"}[5m])) > 0
        for: 10m
        annotations: { summary: "Requests are refused. Add workers of the role that has a queue." }
      - alert: BatonSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(vllm:time_to_first_token_seconds_bucket{job="baton"}[5m]))) > 5
        for: 10m
        annotations: { summary: "One first token in twenty takes over 5 s. See the time by stage." }
      - alert: BatonFailovers
        expr: sum(increase(baton:failovers_total{job="baton"}[10m])) > 0
        annotations: { summary: "A worker was lost in mid-request. Find out why it died." }
      - alert: BatonPreemptions
        expr: sum(rate(vllm:num_preemptions_total{job="baton"}[5m])) > 0.1
        for: 10m
        annotations: { summary: "A KV pool is too small for the load. Add decode workers." }
      - alert: BatonQuarantinedBlocks
        expr: baton:worker_quarantined_blocks{job="baton"} > 0
        for: 10m
        annotations: { summary: "A sender froze in mid-transfer. Restart it to free the blocks." }
