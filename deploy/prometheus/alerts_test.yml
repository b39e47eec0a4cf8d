# For `promtool test rules`. Each alert is silent at first, and then fires for one series.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="corelot", instance="a"}', values: 1 0x10}
      - {series: 'up{job="node", instance="b"}', values: 0x10}
    alert_rule_test:
      - {alertname: CorelotAgentDown, eval_time: 2m}
      - alertname: CorelotAgentDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: corelot, instance: a}
            exp_annotations:
              summary: The agent on a does not answer. Workloads run on, but none is restarted.
  - interval: 1m
    input_series:
      - {series: 'corelot_problems{instance="a"}', values: 0 1 0 1x10}
    alert_rule_test:
      - {alertname: CorelotCannotEnforce, eval_time: 6m}
      - alertname: CorelotCannotEnforce
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The agent on a cannot enforce or store something. Run `corelot status`.
  - interval: 1m
    input_series:
      - {series: 'corelot_instance_restarts_total{name="web.0"}', values: 0+1x10}
      - {series: 'corelot_instance_state{name="web.0", state="backoff"}', values: 1x10}
      - {series: 'corelot_instance_restarts_total{name="recovered.0"}', values: 0 5x9}
    alert_rule_test:
      - {alertname: CorelotCrashLoop, eval_time: 1m}
      - alertname: CorelotCrashLoop
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, name: web.0}
            exp_annotations:
              summary: web.0 keeps restarting. Run `corelot events web.0`.
  - interval: 1m
    input_series:
      - {series: 'corelot_instance_state{name="web.0", state="queued"}', values: 1x20}
      - {series: 'corelot_instance_state{name="job.0", state="succeeded"}', values: 1x20}
    alert_rule_test:
      - {alertname: CorelotInstanceNotRunning, eval_time: 10m}
      - alertname: CorelotInstanceNotRunning
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, name: web.0, state: queued}
            exp_annotations:
              summary: web.0 is queued. Run `corelot status web.0`.
  - interval: 1m
    input_series:
      - {series: 'corelot_instance_rollout_failed{name="web.0"}', values: 0 0 1 1}
    alert_rule_test:
      - {alertname: CorelotRolloutFailed, eval_time: 1m}
      - alertname: CorelotRolloutFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, name: web.0}
            exp_annotations:
              summary: The last rollout of web.0 failed, so it may not run what its file says.
  - interval: 1m
    input_series:
      - {series: 'corelot_instance_latency_seconds{name="web.0"}', values: 0.001x5 0.009x20}
      - {series: 'corelot_instance_latency_target_seconds{name="web.0"}', values: 0.002x26}
    alert_rule_test:
      - {alertname: CorelotLatencyTargetMissed, eval_time: 8m}
      - alertname: CorelotLatencyTargetMissed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, name: web.0}
            exp_annotations:
              summary: web.0 misses its latency target. Run `corelot why web.0`.
  - interval: 1m
    input_series:
      - {series: 'corelot_instance_suffering{name="web.0"}', values: 0x5 1x20}
      - {series: 'corelot_instance_suffering{name="api.0"}', values: 1x26}
      - {series: 'corelot_instance_latency_seconds{name="api.0"}', values: 0.009x26}
    alert_rule_test:
      - {alertname: CorelotServiceStalled, eval_time: 8m}
      - alertname: CorelotServiceStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, name: web.0}
            exp_annotations:
              summary: web.0 waits for a CPU, a disk or memory. Run `corelot why web.0`.
  - interval: 1m
    input_series:
      - {series: 'corelot_instance_evictions_total{name="job.0"}', values: 0x9 1x9 2x9 3x30}
    alert_rule_test:
      - {alertname: CorelotRepeatedEvictions, eval_time: 15m}
      - alertname: CorelotRepeatedEvictions
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: info, name: job.0}
            exp_annotations:
              summary: job.0 is evicted again and again, and may never finish here.
