# Alert rules for corelot's agents. They expect a scrape job called corelot.
groups:
  - name: corelot
    rules:
      - alert: CorelotAgentDown
        expr: up{job="corelot"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer. Workloads run on, but none is restarted.
      - alert: CorelotCannotEnforce
        expr: corelot_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot enforce or store something. Run `corelot status`.
      - alert: CorelotCrashLoop
        expr: |
          increase(corelot_instance_restarts_total[10m]) > 3
            and on (instance, name) last_over_time(corelot_instance_state{state="backoff"}[3m])
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.name }} keeps restarting. Run `corelot events {{ $labels.name }}`.'
      - alert: CorelotInstanceNotRunning
        expr: corelot_instance_state{state=~"queued|degraded|failed|lost|gone"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.name }} is {{ $labels.state }}. Run `corelot status {{ $labels.name }}`.'
      - alert: CorelotRolloutFailed
        expr: corelot_instance_rollout_failed == 1
        labels: {severity: warning}
        annotations:
          summary: The last rollout of {{ $labels.name }} failed, so it may not run what its file says.
      - alert: CorelotLatencyTargetMissed
        expr: avg_over_time((corelot_instance_latency_seconds > bool corelot_instance_latency_target_seconds)[5m:15s]) > 0.5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.name }} misses its latency target. Run `corelot why {{ $labels.name }}`.'
      - alert: CorelotServiceStalled
        expr: avg_over_time(corelot_instance_suffering[5m]) > 0.5 unless corelot_instance_latency_seconds
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.name }} waits for a CPU, a disk or memory. Run `corelot why {{ $labels.name }}`.'
      - alert: CorelotRepeatedEvictions
        expr: increase(corelot_instance_evictions_total[1h]) > 2
        labels: {severity: info}
        annotations:
          summary: '{{ $labels.name }} is evicted again and again, and may never finish here.'
