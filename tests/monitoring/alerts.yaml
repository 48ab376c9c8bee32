# For `promtool test rules`. Samples are a minute apart; `1x9` is ten of them.
rule_files: [../../deploy/helm/npu-agent/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a fault that no scrape saw pages with its pod, from the first sample
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_must_leave{instance="a",chip="Ascend910-0"}', values: 0x10}
      - {series: 'npu_agent_chip_recent_fault_pods{instance="a",chip="Ascend910-0",code="8C084E00",meaning="heartbeat lost",cordoned="false",namespace="team",pod_name="job"}', values: _ 1x4 stale}
    alert_rule_test:
      - {eval_time: 0m, alertname: NPUChipFaulty, exp_alerts: []}
      - eval_time: 1m
        alertname: NPUChipFaulty
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, chip: Ascend910-0, code: 8C084E00, meaning: heartbeat lost, cordoned: "false", namespace: team, pod_name: job}
            exp_annotations:
              summary: "Ascend910-0 on a had a fault under team/job"
              description: "8C084E00: heartbeat lost. Pods hit in this namespace: 1"
              runbook_url: docs/alerts.md#npuchipfaulty
      - {eval_time: 8m, alertname: NPUChipFaulty, exp_alerts: []}

  - name: a shared chip pages once across a rollout of the agent, and warns once it is empty
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_recent_fault_pods{instance="a",chip="Ascend910-0",code="8C084E00",meaning="heartbeat lost",cordoned="false",namespace="kube-system",pod="old",exported_namespace="team",pod_name="job"}', values: 30 30 stale}
      - {series: 'npu_agent_chip_recent_fault_pods{instance="a",chip="Ascend910-0",code="8C084E00",meaning="heartbeat lost",cordoned="false",namespace="kube-system",pod="new",exported_namespace="team",pod_name="job"}', values: _ _ _ 30 30 stale}
      - {series: 'npu_agent_chip_recent_fault_pods{instance="a",chip="Ascend910-0",code="8C084E00",meaning="heartbeat lost",cordoned="false",namespace="kube-system",pod="new"}', values: _ _ _ 0x5 stale}
    alert_rule_test:
      - eval_time: 2m
        alertname: NPUChipFaulty
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, chip: Ascend910-0, code: 8C084E00, meaning: heartbeat lost, cordoned: "false", namespace: kube-system, exported_namespace: team, pod_name: job}
            exp_annotations:
              summary: "Ascend910-0 on a had a fault under team/job"
              description: "8C084E00: heartbeat lost. Pods hit in this namespace: 30"
              runbook_url: docs/alerts.md#npuchipfaulty
      - eval_time: 3m
        alertname: NPUChipFaulty
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, chip: Ascend910-0, code: 8C084E00, meaning: heartbeat lost, cordoned: "false", namespace: kube-system, exported_namespace: team, pod_name: job}
            exp_annotations:
              summary: "Ascend910-0 on a had a fault under team/job"
              description: "8C084E00: heartbeat lost. Pods hit in this namespace: 30"
              runbook_url: docs/alerts.md#npuchipfaulty
      - eval_time: 8m
        alertname: NPUChipFaulty
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0, code: 8C084E00, meaning: heartbeat lost, cordoned: "false", namespace: kube-system}
            exp_annotations:
              summary: "Ascend910-0 on a had a fault under no known pod"
              description: "8C084E00: heartbeat lost"
              runbook_url: docs/alerts.md#npuchipfaulty
      - {eval_time: 11m, alertname: NPUChipFaulty, exp_alerts: []}

  - name: a fault on an empty or cordoned chip only warns
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_recent_fault_pods{instance="a",chip="Ascend910-0",code="8C084E00",meaning="heartbeat lost",cordoned="false"}', values: 0 stale}
      - {series: 'npu_agent_chip_recent_fault_pods{instance="a",chip="Ascend910-1",code="8C084E00",meaning="heartbeat lost",cordoned="true",namespace="team",pod_name="job"}', values: 1 stale}
    alert_rule_test:
      - eval_time: 0m
        alertname: NPUChipFaulty
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0, code: 8C084E00, meaning: heartbeat lost, cordoned: "false"}
            exp_annotations:
              summary: "Ascend910-0 on a had a fault under no known pod"
              description: "8C084E00: heartbeat lost"
              runbook_url: docs/alerts.md#npuchipfaulty
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-1, code: 8C084E00, meaning: heartbeat lost, cordoned: "true", namespace: team, pod_name: job}
            exp_annotations:
              summary: "Ascend910-1 on a had a fault while cordoned"
              description: "8C084E00: heartbeat lost"
              runbook_url: docs/alerts.md#npuchipfaulty
      - {eval_time: 3m, alertname: NPUChipFaulty, exp_alerts: []}

  - name: a fault pages if pods stay unknown, and not if they are unknown only at a start
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_recent_fault_pods{instance="a",chip="Ascend910-0",code="8C084E00",meaning="heartbeat lost",cordoned="false"}', values: 0x4 stale}
      - {series: 'npu_agent_chip_must_leave{instance="a",chip="Ascend910-0"}', values: 1x4 0x4}
      - {series: 'npu_agent_attribution_up{instance="a"}', values: 0 1 0x6}
    alert_rule_test:
      - eval_time: 0m
        alertname: NPUChipFaulty
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0, code: 8C084E00, meaning: heartbeat lost, cordoned: "false"}
            exp_annotations:
              summary: "Ascend910-0 on a had a fault under no known pod"
              description: "8C084E00: heartbeat lost"
              runbook_url: docs/alerts.md#npuchipfaulty
      - eval_time: 1m
        alertname: NPUChipFaulty
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0, code: 8C084E00, meaning: heartbeat lost, cordoned: "false"}
            exp_annotations:
              summary: "Ascend910-0 on a had a fault under no known pod"
              description: "8C084E00: heartbeat lost"
              runbook_url: docs/alerts.md#npuchipfaulty
      - eval_time: 3m
        alertname: NPUChipFaulty
        exp_alerts:
          - exp_labels: {severity: critical, attribution: down, instance: a, chip: Ascend910-0, code: 8C084E00, meaning: heartbeat lost, cordoned: "false"}
            exp_annotations:
              summary: "Ascend910-0 on a is faulty, and it is not known whether a pod has it"
              description: "8C084E00: heartbeat lost"
              runbook_url: docs/alerts.md#npuchipfaulty
      - {eval_time: 7m, alertname: NPUChipFaulty, exp_alerts: []}

  - name: a restart of the agent, whose counts begin again, raises nothing
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_faults_total{instance="a",chip="Ascend910-0",level="RestartNPU"}', values: 3 3 stale 0x4}
      - {series: 'npu_agent_chip_resets_total{instance="a",chip="Ascend910-0",outcome="failed"}', values: 1 1 stale 0x4}
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-0"}', values: 1 1 stale 0 1x3}
      - {series: 'npu_agent_ready{instance="a"}', values: 1 1 stale 0 1x3}
      - {series: 'npu_agent_ascend_present{instance="a"}', values: 1 1 stale 1x4}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[10m])', eval_time: 7m, exp_samples: []}

  - name: a degraded chip alerts once, however many pods share it
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_degraded{instance="a",chip="Ascend910-0",kind="throttled",meaning="too hot",impact="report"}', values: _ 1 1 stale}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="throttled",meaning="too hot",namespace="kube-system",exported_namespace="team",pod_name="p0"}', values: _ 1 1 stale}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="throttled",meaning="too hot",namespace="kube-system",exported_namespace="team",pod_name="p1"}', values: _ 1 1 stale}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="throttled",meaning="too hot",namespace="kube-system",exported_namespace="team",pod_name="p2"}', values: _ 1 1 stale}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="throttled",meaning="too hot",namespace="kube-system",exported_namespace="team",pod_name="p3"}', values: _ 1 1 stale}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="throttled",meaning="too hot",namespace="kube-system",exported_namespace="team",pod_name="p4"}', values: _ 1 1 stale}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="throttled",meaning="too hot",namespace="kube-system",exported_namespace="team",pod_name="p5"}', values: _ 1 1 stale}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="throttled",meaning="too hot",namespace="kube-system",exported_namespace="team",pod_name="p6"}', values: _ 1 1 stale}
    alert_rule_test:
      - {eval_time: 0m, alertname: NPUChipDegraded, exp_alerts: []}
      - eval_time: 1m
        alertname: NPUChipDegraded
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0, kind: throttled, meaning: too hot, impact: report}
            exp_annotations:
              summary: "Ascend910-0 on a is degraded: too hot"
              description: "Reasons: throttled (too hot). Pods: team/p0 team/p1 team/p2 team/p3 team/p4 and more"
              runbook_url: docs/alerts.md#npuchipdegraded
      - {eval_time: 5m, alertname: NPUChipDegraded, exp_alerts: []}

  - name: a long wait for a reset alerts
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_awaits_reset{instance="a",chip="Ascend910-0"}', values: 1x15 0}
      - {series: 'npu_agent_chip_awaits_reset{instance="a",chip="Ascend910-1"}', values: 1x9 0x6}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="fault",code="8C084E00",meaning="heartbeat lost",namespace="team",pod_name="job"}', values: 1x15}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="unrepaired",namespace="team",pod_name="job"}', values: 1x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: NPUChipAwaitsReset, exp_alerts: []}
      - eval_time: 15m
        alertname: NPUChipAwaitsReset
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0}
            exp_annotations:
              summary: "Ascend910-0 on a has waited 15 minutes for a reset"
              description: "Reasons: fault 8C084E00 (heartbeat lost); unrepaired. Pods: team/job"
              runbook_url: docs/alerts.md#npuchipawaitsreset
      - {eval_time: 16m, alertname: NPUChipAwaitsReset, exp_alerts: []}

  - name: an eviction that one hold after another keeps back alerts, unless the pod opted out
    interval: 1m
    input_series:
      - {series: 'npu_agent_evictions_held{instance="a",chip="Ascend910-0",code="8C084E00",hold="limit"}', values: 1x4 stale}
      - {series: 'npu_agent_evictions_held{instance="a",chip="Ascend910-0",code="8C084E00",hold="budget"}', values: _x5 1x5 stale}
      - {series: 'npu_agent_evictions_held{instance="a",chip="Ascend910-1",code="8C084E00",hold="opted-out"}', values: 1x11}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="fault",code="8C084E00",meaning="heartbeat lost",namespace="team",pod_name="job"}', values: 1x11}
    alert_rule_test:
      - {eval_time: 9m, alertname: NPUEvictionHeld, exp_alerts: []}
      - eval_time: 10m
        alertname: NPUEvictionHeld
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0, code: 8C084E00}
            exp_annotations:
              summary: "An eviction for Ascend910-0 on a has been blocked for 10 minutes: budget"
              description: "Reasons: fault 8C084E00 (heartbeat lost). Pods: team/job"
              runbook_url: docs/alerts.md#npuevictionheld
      - {eval_time: 11m, alertname: NPUEvictionHeld, exp_alerts: []}

  - name: a failed acceptance test alerts until the chip is released
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-0"}', values: 0 0 1}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="testing"}', values: 1 stale}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="test-failed"}', values: _ 1 stale}
    alert_rule_test:
      - {eval_time: 0m, alertname: NPUTestFailed, exp_alerts: []}
      - eval_time: 1m
        alertname: NPUTestFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0}
            exp_annotations:
              summary: "Ascend910-0 on a failed its acceptance test"
              description: "Reasons: test-failed. Pods: none"
              runbook_url: docs/alerts.md#nputestfailed
      - {eval_time: 2m, alertname: NPUTestFailed, exp_alerts: []}

  - name: devices without a driver alert, unless NPUAgentNotReady covers the node
    interval: 1m
    input_series:
      - {series: 'npu_agent_ascend_present{instance="a"}', values: 1x16}
      - {series: 'npu_agent_ready{instance="a"}', values: 0x15 1}
      - {series: 'npu_agent_ascend_present{instance="no-chips"}', values: 0x16}
      - {series: 'npu_agent_ready{instance="no-chips"}', values: 0x16}
      - {series: 'npu_agent_ascend_present{instance="was-ready"}', values: 1x16}
      - {series: 'npu_agent_ready{instance="was-ready"}', values: 1 0x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: NPUDriverNotLoaded, exp_alerts: []}
      - eval_time: 15m
        alertname: NPUDriverNotLoaded
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a has Ascend devices, and their driver has not loaded"
              runbook_url: docs/alerts.md#npudrivernotloaded
      - {eval_time: 16m, alertname: NPUDriverNotLoaded, exp_alerts: []}

  - name: a withheld chip alerts, unless it is cordoned or has another alert
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-0"}', values: 0x30 1}
      - {series: 'npu_agent_chip_must_leave{instance="a",chip="Ascend910-0"}', values: 0x31}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="missing"}', values: 1x30}
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-1"}', values: 0x31}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-1",kind="cordon"}', values: 1x31}
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-2"}', values: 0x31}
      - {series: 'npu_agent_chip_must_leave{instance="a",chip="Ascend910-2"}', values: 1x31}
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-3"}', values: 0x31}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-3",kind="test-failed"}', values: 1x31}
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-4"}', values: 0x31}
      - {series: 'npu_agent_chip_degraded{instance="a",chip="Ascend910-4",impact="withhold"}', values: 1x31}
      - {series: 'npu_agent_chip_offered{instance="b",chip="Ascend910-0"}', values: 0x31}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="b",chip="Ascend910-0",kind="cordon"}', values: 1x31}
    alert_rule_test:
      - {eval_time: 29m, alertname: NPUChipWithheld, exp_alerts: []}
      - eval_time: 30m
        alertname: NPUChipWithheld
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0}
            exp_annotations:
              summary: "Ascend910-0 on a has been withheld for 30 minutes"
              description: "Reasons: missing. Pods: none"
              runbook_url: docs/alerts.md#npuchipwithheld
      - {eval_time: 31m, alertname: NPUChipWithheld, exp_alerts: []}

  - name: a lasting network fault alerts, and a blip does not
    interval: 1m
    input_series:
      - {series: 'npu_agent_chip_network_healthy{instance="a",chip="Ascend910-0"}', values: 0x2 1}
      - {series: 'npu_agent_chip_network_healthy{instance="a",chip="Ascend910-1"}', values: 1 1 0 1}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="network",code="81078603",meaning="link down",namespace="team",pod_name="job"}', values: 1x2}
    alert_rule_test:
      - {eval_time: 1m, alertname: NPUNetworkUnhealthy, exp_alerts: []}
      - eval_time: 2m
        alertname: NPUNetworkUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, chip: Ascend910-0}
            exp_annotations:
              summary: "Ascend910-0 on a has a network fault"
              description: "Reasons: network 81078603 (link down). Pods: team/job"
              runbook_url: docs/alerts.md#npunetworkunhealthy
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
            exp_annotations:
              summary: "A reset did not mend Ascend910-0 on a"
              description: "Reasons: none. Pods: none"
              runbook_url: docs/alerts.md#npuresetfailed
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
            exp_annotations:
              summary: "notebook has left Ascend910-0 on a idle for 2 hours"
              runbook_url: docs/alerts.md#npuchipidle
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
            exp_annotations:
              summary: "The agent on a cannot be scraped"
              runbook_url: docs/alerts.md#npuagentdown
      - eval_time: 1501m
        alertname: NPUAgentDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "The agent on a cannot be scraped"
              runbook_url: docs/alerts.md#npuagentdown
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
            exp_annotations:
              summary: "The agent on a is not serving its chips"
              runbook_url: docs/alerts.md#npuagentnotready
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
            exp_annotations:
              summary: "The agent on a is not serving its chips"
              runbook_url: docs/alerts.md#npuagentnotready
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
            exp_annotations:
              summary: "The agent on a refuses a policy document"
              runbook_url: docs/alerts.md#npupolicyrefused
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
            exp_annotations:
              summary: "The agent on a cannot write its state"
              runbook_url: docs/alerts.md#npustatenotstored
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
            exp_annotations:
              summary: "The agent on a cannot tell which pod has each chip"
              runbook_url: docs/alerts.md#npuattributiondown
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
            exp_annotations:
              summary: "Requests from a to the API server keep failing"
              runbook_url: docs/alerts.md#npuapierrors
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
      - {series: 'npu_agent_chip_recent_fault_pods{instance="a",chip="Ascend910-0",code="8C084E00",meaning="heartbeat lost",cordoned="false",namespace="team",pod_name="job"}', values: 1x130}
      - {series: 'npu_agent_chip_recent_fault_pods{instance="a",chip="Ascend910-1",code="8C084E00",meaning="heartbeat lost",cordoned="false"}', values: 1x130}
      - {series: 'npu_agent_chip_degraded{instance="a",chip="Ascend910-0"}', values: 1x130}
      - {series: 'npu_agent_chip_awaits_reset{instance="a",chip="Ascend910-0"}', values: 1x130}
      - {series: 'npu_agent_evictions_held{instance="a",chip="Ascend910-0",code="8C084E00",hold="budget"}', values: 1x130}
      - {series: 'npu_agent_chip_offered{instance="a",chip="Ascend910-0"}', values: 1x130}
      - {series: 'npu_agent_chip_reason_start_time_seconds{instance="a",chip="Ascend910-0",kind="test-failed"}', values: 1x130}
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
