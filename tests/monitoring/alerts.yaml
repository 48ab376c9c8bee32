# For `promtool test rules`. Samples are a minute apart; `1x9` is ten of them.
rule_files: [../../deploy/helm/npu-agent/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a faulty chip alerts at once
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_must_leave{instance="a",chip="Ascend910-0"}', values: 0 1 0}
      - {series: 'npu_agent_chip_must_leave{instance="a",chip="Ascend910-1"}', values: 0x2}
    alert_rule_test:
      - {eval_time: 0m, alertname: NPUChipFaulty, exp_alerts: []}
      - eval_time: 1m
        alertname: NPUChipFaulty
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, chip: Ascend910-0}
            exp_annotations: {summary: "Ascend910-0 on a is faulty, and work must leave it"}
      - {eval_time: 2m, alertname: NPUChipFaulty, exp_alerts: []}

  - name: a withheld chip alerts, unless it is itself cordoned or faulty
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-0"}', values: 0x30 1}
      - {series: 'npu_agent_chip_must_leave{instance="a",chip="Ascend910-0"}', values: 0x31}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="missing"}', values: 1x30}
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-1"}', values: 0x31}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-1",kind="cordon"}', values: 1x31}
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-2"}', values: 0x31}
      - {series: 'npu_agent_chip_must_leave{instance="a",chip="Ascend910-2"}', values: 1x31}
      - {series: 'npu_agent_chip_offered{instance="b",chip="Ascend910-0"}', values: 0x31}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="b",chip="Ascend910-0",kind="cordon"}', values: 1x31}
    alert_rule_test:
      - {eval_time: 29m, alertname: NPUChipWithheld, exp_alerts: []}
      - eval_time: 30m
        alertname: NPUChipWithheld
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0}
            exp_annotations: {summary: "Ascend910-0 on a has been withheld for 30 minutes"}
      - {eval_time: 31m, alertname: NPUChipWithheld, exp_alerts: []}

  - name: a lasting network fault alerts, and a blip does not
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_network_healthy{instance="a",chip="Ascend910-0"}', values: 0x2 1}
      - {series: 'npu_agent_chip_network_healthy{instance="a",chip="Ascend910-1"}', values: 1 1 0 1}
    alert_rule_test:
      - {eval_time: 1m, alertname: NPUNetworkUnhealthy, exp_alerts: []}
      - eval_time: 2m
        alertname: NPUNetworkUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0}
            exp_annotations: {summary: "Ascend910-0 on a has a network fault"}
      - {eval_time: 3m, alertname: NPUNetworkUnhealthy, exp_alerts: []}

  - name: a failed reset alerts for a while, and a good one does not
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_resets_total{instance="a",chip="Ascend910-0",outcome="failed"}', values: 0x4 1x40}
      - {series: 'npu_agent_chip_resets_total{instance="a",chip="Ascend910-1",outcome="succeeded"}', values: 0x4 1x40}
    alert_rule_test:
      - {eval_time: 4m, alertname: NPUResetFailed, exp_alerts: []}
      - eval_time: 5m
        alertname: NPUResetFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0, outcome: failed}
            exp_annotations: {summary: "A reset did not mend Ascend910-0 on a"}
      - {eval_time: 36m, alertname: NPUResetFailed, exp_alerts: []}

  - name: an idle chip alerts until it works again
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_idle_seconds{instance="a",chip="Ascend910-0",pod_name="notebook"}', values: 7170 7230 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: NPUChipIdle, exp_alerts: []}
      - eval_time: 1m
        alertname: NPUChipIdle
        exp_alerts:
          - exp_labels: {severity: info, instance: a, chip: Ascend910-0, pod_name: notebook}
            exp_annotations: {summary: "notebook has left Ascend910-0 on a idle for 2 hours"}
      - {eval_time: 2m, alertname: NPUChipIdle, exp_alerts: []}

  - name: a dead agent alerts for over a day; other targets and nodes with no chips do not
    interval: 1m
    input_series:
      - {series: 'up{instance="a"}', values: 1 0x1500 1}
      - {series: 'npu_agent_ready{instance="a"}', values: 1 stale}
      - {series: 'up{instance="no-chips"}', values: 1 0x1501}
      - {series: 'npu_agent_ready{instance="no-chips"}', values: 0 stale}
      - {series: 'up{instance="other"}', values: 1 0x1501}
    alert_rule_test:
      - {eval_time: 5m, alertname: NPUAgentDown, exp_alerts: []}
      - eval_time: 6m
        alertname: NPUAgentDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The agent on a cannot be scraped"}
      - eval_time: 1501m
        alertname: NPUAgentDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The agent on a cannot be scraped"}
      - {eval_time: 1502m, alertname: NPUAgentDown, exp_alerts: []}

  - name: an agent with chips that was never ready alerts; one with no chips does not
    interval: 1m
    input_series:
      - {series: 'npu_agent_ready{instance="a"}', values: 0x10 1}
      - {series: 'machine_npu_nums{instance="a"}', values: 8x11}
      - {series: 'npu_agent_ready{instance="no-driver"}', values: 0x11}
      - {series: 'npu_agent_ready{instance="no-chips"}', values: 0x11}
      - {series: 'machine_npu_nums{instance="no-chips"}', values: 0x11}
    alert_rule_test:
      - {eval_time: 9m, alertname: NPUAgentNotReady, exp_alerts: []}
      - eval_time: 10m
        alertname: NPUAgentNotReady
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The agent on a is not serving its chips"}
      - {eval_time: 11m, alertname: NPUAgentNotReady, exp_alerts: []}

  - name: an agent that was ready alerts though it knows no chips now
    interval: 1m
    input_series:
      - {series: 'npu_agent_ready{instance="a"}', values: 1 0x10 1}
    alert_rule_test:
      - {eval_time: 10m, alertname: NPUAgentNotReady, exp_alerts: []}
      - eval_time: 11m
        alertname: NPUAgentNotReady
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The agent on a is not serving its chips"}
      - {eval_time: 12m, alertname: NPUAgentNotReady, exp_alerts: []}

  - name: a refused policy alerts where there are chips
    interval: 1m
    input_series:
      - {series: 'npu_agent_policy_valid{instance="a"}', values: 0x5 1}
      - {series: 'machine_npu_nums{instance="a"}', values: 8x6}
      - {series: 'npu_agent_policy_valid{instance="no-chips"}', values: 0x6}
    alert_rule_test:
      - {eval_time: 4m, alertname: NPUPolicyRefused, exp_alerts: []}
      - eval_time: 5m
        alertname: NPUPolicyRefused
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The agent on a refuses a policy document"}
      - {eval_time: 6m, alertname: NPUPolicyRefused, exp_alerts: []}

  - name: unwritten state alerts where there are chips
    interval: 1m
    input_series:
      - {series: 'npu_agent_state_stored{instance="a"}', values: 0x5 1}
      - {series: 'npu_agent_chip_offered{instance="a", chip="pci-0000-3b-00-1"}', values: 1x6}
      - {series: 'npu_agent_state_stored{instance="no-chips"}', values: 0x6}
    alert_rule_test:
      - {eval_time: 4m, alertname: NPUStateNotStored, exp_alerts: []}
      - eval_time: 5m
        alertname: NPUStateNotStored
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The agent on a cannot write its state"}
      - {eval_time: 6m, alertname: NPUStateNotStored, exp_alerts: []}

  - name: lost attribution alerts where there are chips
    interval: 1m
    input_series:
      - {series: 'npu_agent_attribution_up{instance="a"}', values: 0x10 1}
      - {series: 'machine_npu_nums{instance="a"}', values: 8x11}
      - {series: 'npu_agent_attribution_up{instance="no-chips"}', values: 0x11}
    alert_rule_test:
      - {eval_time: 9m, alertname: NPUAttributionDown, exp_alerts: []}
      - eval_time: 10m
        alertname: NPUAttributionDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The agent on a cannot tell which pod holds which chip"}
      - {eval_time: 11m, alertname: NPUAttributionDown, exp_alerts: []}

  - name: lasting API errors alert, and a burst does not
    interval: 1m
    input_series:
      - {series: 'npu_agent_api_errors_total{instance="a"}', values: 0+3x20 60x10}
      - {series: 'npu_agent_api_errors_total{instance="b"}', values: 0x13 50x17}
    alert_rule_test:
      - {eval_time: 15m, alertname: NPUAPIErrors, exp_alerts: []}
      - eval_time: 16m
        alertname: NPUAPIErrors
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Requests from a to the API server keep failing"}
      - {eval_time: 26m, alertname: NPUAPIErrors, exp_alerts: []}

  - name: a paused node raises no alert, even while it reboots
    interval: 1m
    input_series:
      - {series: 'npu_agent_paused{instance="a"}', values: 1x130}
      - {series: 'npu_agent_chip_must_leave{instance="a",chip="Ascend910-0"}', values: 1x130}
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-1"}', values: 0x130}
      - {series: 'npu_agent_chip_network_healthy{instance="a",chip="Ascend910-1"}', values: 0x130}
      - {series: 'npu_agent_chip_resets_total{instance="a",chip="Ascend910-1",outcome="failed"}', values: 0+1x130}
      - {series: 'npu_agent_chip_idle_seconds{instance="a",chip="Ascend910-1"}', values: 9000x130}
      - {series: 'npu_agent_ready{instance="a"}', values: 0x130}
      - {series: 'npu_agent_policy_valid{instance="a"}', values: 0x130}
      - {series: 'npu_agent_state_stored{instance="a"}', values: 0x130}
      - {series: 'npu_agent_attribution_up{instance="a"}', values: 0x130}
      - {series: 'npu_agent_api_errors_total{instance="a"}', values: 0+1x130}
      - {series: 'machine_npu_nums{instance="a"}', values: 8x130}
      - {series: 'npu_agent_paused{instance="b"}', values: 1 1 stale}
      - {series: 'npu_agent_ready{instance="b"}', values: 1 1 stale}
      - {series: 'up{instance="b"}', values: 1 1 0x128}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 2h, exp_samples: []}
