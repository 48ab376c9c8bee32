# A Prometheus rule file. Each alert has an entry of the same name in docs/alerts.md.
# None fires for a node that is paused for maintenance.
groups:
  - name: npu-chips
    rules:
      - alert: NPUChipFaulty
        expr: |
          npu_agent_chip_must_leave == 1
          unless on (job, instance) npu_agent_paused == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.chip }} on {{ $labels.instance }} is faulty, and work must leave it"

      - alert: NPUChipWithheld
        expr: |
          npu_agent_chip_offered == 0
          unless on (job, instance, chip) npu_agent_chip_must_leave == 1
          unless on (job, instance, chip) npu_agent_chip_reason_start_time_seconds{kind="cordon"}
          unless on (job, instance) npu_agent_paused == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.chip }} on {{ $labels.instance }} has been withheld for 30 minutes"

      - alert: NPUNetworkUnhealthy
        expr: |
          npu_agent_chip_network_healthy == 0
          unless on (job, instance) npu_agent_paused == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.chip }} on {{ $labels.instance }} has a network fault"

      - alert: NPUResetFailed
        expr: |
          increase(npu_agent_chip_resets_total{outcome="failed"}[30m]) > 0
          unless on (job, instance) npu_agent_paused == 1
        labels: {severity: warning}
        annotations:
          summary: "A reset did not mend {{ $labels.chip }} on {{ $labels.instance }}"

      - alert: NPUChipIdle
        expr: |
          npu_agent_chip_idle_seconds > 2 * 3600
          unless on (job, instance) npu_agent_paused == 1
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.pod_name }} has left {{ $labels.chip }} on {{ $labels.instance }} idle for 2 hours"

  # The agent also runs on nodes with no chips. None of these fire there.
  - name: npu-agent
    rules:
      # A target is known by what it once served, so the job may have any name.
      # The ALERTS term keeps the alert firing after those samples have aged out.
      - alert: NPUAgentDown
        expr: |
          up == 0 and on (job, instance)
          (max_over_time(npu_agent_ready[1d]) == 1 or ALERTS{alertname="NPUAgentDown"})
          unless on (job, instance) last_over_time(npu_agent_paused[1d]) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot be scraped"

      - alert: NPUAgentNotReady
        expr: |
          npu_agent_ready == 0 and on (job, instance)
          (machine_npu_nums > 0 or npu_agent_chip_offered or max_over_time(npu_agent_ready[1d]) == 1)
          unless on (job, instance) npu_agent_paused == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} is not serving its chips"

      - alert: NPUPolicyRefused
        expr: |
          npu_agent_policy_valid == 0 and on (job, instance) (machine_npu_nums > 0 or npu_agent_chip_offered)
          unless on (job, instance) npu_agent_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} refuses a policy document"

      - alert: NPUStateNotStored
        expr: |
          npu_agent_state_stored == 0 and on (job, instance) (machine_npu_nums > 0 or npu_agent_chip_offered)
          unless on (job, instance) npu_agent_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot write its state"

      - alert: NPUAttributionDown
        expr: |
          npu_agent_attribution_up == 0 and on (job, instance) (machine_npu_nums > 0 or npu_agent_chip_offered)
          unless on (job, instance) npu_agent_paused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot tell which pod holds which chip"

      - alert: NPUAPIErrors
        expr: |
          increase(npu_agent_api_errors_total[5m]) > 0
          unless on (job, instance) npu_agent_paused == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests from {{ $labels.instance }} to the API server keep failing"
