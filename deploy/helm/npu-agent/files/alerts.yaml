# A Prometheus rule file. Each alert has an entry of the same name in docs/alerts.md.
# None fires for a node that is paused for maintenance.
#
# The workload's namespace is `exported_namespace` if the target has a `namespace` of its own, and
# otherwise `namespace`. No expression depends on which, and annotations try both.
groups:
  - name: npu-chips
    rules:
      # The agent keeps this series for 5 minutes after the fault, so no scrape can miss it. The range
      # bridges a restart of the agent, and `pod`, which is the agent's own, changes in a rollout.
      - alert: NPUChipFaulty
        expr: |
          max without (pod) (last_over_time(npu_agent_chip_recent_fault_pods{cordoned="false"}[2m])) > 0
          unless on (job, instance) npu_agent_paused == 1
        labels: {severity: critical}
        annotations:
          runbook_url: "docs/alerts.md#npuchipfaulty"
          summary: "{{ $labels.chip }} on {{ $labels.instance }} had a fault under {{ or $labels.exported_namespace $labels.namespace }}/{{ $labels.pod_name }}"
          description: "{{ $labels.code }}: {{ $labels.meaning }}. Pods hit in this namespace: {{ $value }}"

      # The chip may have a pod, and the agent cannot tell. After a start it cannot for a moment.
      - alert: NPUChipFaulty
        expr: |
          max without (pod) (npu_agent_chip_recent_fault_pods{cordoned="false"}) == 0
          and on (job, instance, chip) npu_agent_chip_must_leave == 1
          and on (job, instance) npu_agent_attribution_up == 0
          unless on (job, instance, chip) npu_agent_chip_recent_fault_pods > 0
          unless on (job, instance) npu_agent_paused == 1
        for: 1m
        labels: {severity: critical, attribution: down}
        annotations:
          runbook_url: "docs/alerts.md#npuchipfaulty"
          summary: "{{ $labels.chip }} on {{ $labels.instance }} is faulty, and it is not known whether a pod has it"
          description: "{{ $labels.code }}: {{ $labels.meaning }}"

      - alert: NPUChipFaulty
        expr: |
          max without (pod) (last_over_time(npu_agent_chip_recent_fault_pods[2m]))
          unless on (job, instance, chip) last_over_time(npu_agent_chip_recent_fault_pods{cordoned="false"}[2m]) > 0
          unless on (job, instance, chip) ALERTS{alertname="NPUChipFaulty", severity="critical", alertstate="firing"}
          unless on (job, instance) npu_agent_paused == 1
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npuchipfaulty"
          summary: '{{ $labels.chip }} on {{ $labels.instance }} had a fault {{ if eq $labels.cordoned "true" }}while cordoned{{ else }}under no known pod{{ end }}'
          description: "{{ $labels.code }}: {{ $labels.meaning }}"

      # The alerts from here on are about the chip, and must not start again when its pods change.
      # So they have its reasons and its first 5 pods in the description, and not as labels.
      - alert: NPUChipWithheld
        expr: |
          npu_agent_chip_offered == 0
          unless on (job, instance, chip) npu_agent_chip_must_leave == 1
          unless on (job, instance, chip) npu_agent_chip_reason_start_time_seconds{kind=~"cordon|test-failed"}
          unless on (job, instance, chip) npu_agent_chip_degraded{impact="withhold"}
          unless on (job, instance) npu_agent_paused == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npuchipwithheld"
          summary: "{{ $labels.chip }} on {{ $labels.instance }} has been withheld for 30 minutes"
          description: &reasons-and-pods >-
            {{- $chip := printf "npu_agent_chip_reason_start_time_seconds{job=%q,instance=%q,chip=%q}" $labels.job $labels.instance $labels.chip -}}
            Reasons:
            {{- range $i, $it := printf "count by (kind, code, meaning) (%s)" $chip | query | sortByLabel "code" | sortByLabel "kind" }}
            {{- if $i }};{{ end }} {{ .Labels.kind }}{{ with .Labels.code }} {{ . }}{{ end }}{{ with .Labels.meaning }} ({{ . }}){{ end }}
            {{- else }} none{{ end }}. Pods:
            {{- range $i, $it := printf "count by (exported_namespace, namespace, pod_name) (%s) unless on (pod_name) vector(0)" $chip | query | sortByLabel "pod_name" }}
            {{- if lt $i 5 }} {{ or .Labels.exported_namespace .Labels.namespace }}/{{ .Labels.pod_name }}{{ else if eq $i 5 }} and more{{ end }}
            {{- else }} none{{ end }}

      - alert: NPUChipDegraded
        expr: |
          max without (pod) (last_over_time(npu_agent_chip_degraded[2m]))
          unless on (job, instance) npu_agent_paused == 1
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npuchipdegraded"
          summary: "{{ $labels.chip }} on {{ $labels.instance }} is degraded: {{ $labels.meaning }}"
          description: *reasons-and-pods

      - alert: NPUChipAwaitsReset
        expr: |
          npu_agent_chip_awaits_reset == 1
          unless on (job, instance) npu_agent_paused == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npuchipawaitsreset"
          summary: "{{ $labels.chip }} on {{ $labels.instance }} has waited 15 minutes for a reset"
          description: *reasons-and-pods

      # The hold is left out of the labels, since one can follow another. The holds that are not
      # selected are what the pod's owner or the operator asked for.
      - alert: NPUEvictionHeld
        expr: |
          sum without (hold) (npu_agent_evictions_held{hold!~"opted-out|volcano|paused"})
          unless on (job, instance) npu_agent_paused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npuevictionheld"
          summary: >-
            An eviction for {{ $labels.chip }} on {{ $labels.instance }} has been blocked for 10 minutes:
            {{- range printf "count by (hold) (npu_agent_evictions_held{job=%q,instance=%q,chip=%q})" $labels.job $labels.instance $labels.chip | query | sortByLabel "hold" }} {{ .Labels.hold }}{{ end }}
          description: *reasons-and-pods

      - alert: NPUTestFailed
        expr: |
          npu_agent_chip_offered
          and on (job, instance, chip) npu_agent_chip_reason_start_time_seconds{kind="test-failed"}
          unless on (job, instance) npu_agent_paused == 1
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#nputestfailed"
          summary: "{{ $labels.chip }} on {{ $labels.instance }} failed its acceptance test"
          description: *reasons-and-pods

      - alert: NPUNetworkUnhealthy
        expr: |
          npu_agent_chip_network_healthy == 0
          unless on (job, instance) npu_agent_paused == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npunetworkunhealthy"
          summary: "{{ $labels.chip }} on {{ $labels.instance }} has a network fault"
          description: *reasons-and-pods

      - alert: NPUResetFailed
        expr: |
          increase(npu_agent_chip_resets_total{outcome="failed"}[30m]) > 0
          unless on (job, instance) npu_agent_paused == 1
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npuresetfailed"
          summary: "A reset did not mend {{ $labels.chip }} on {{ $labels.instance }}"
          description: *reasons-and-pods

      - alert: NPUChipIdle
        expr: |
          npu_agent_chip_idle_seconds > 2 * 3600
          unless on (job, instance) npu_agent_paused == 1
        labels: {severity: info}
        annotations:
          runbook_url: "docs/alerts.md#npuchipidle"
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
          runbook_url: "docs/alerts.md#npuagentdown"
          summary: "The agent on {{ $labels.instance }} cannot be scraped"

      - alert: NPUAgentNotReady
        expr: |
          npu_agent_ready == 0 and on (job, instance)
          (machine_npu_nums > 0 or npu_agent_chip_offered or max_over_time(npu_agent_ready[1d]) == 1)
          unless on (job, instance) npu_agent_paused == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          runbook_url: "docs/alerts.md#npuagentnotready"
          summary: "The agent on {{ $labels.instance }} is not serving its chips"

      # This takes the nodes that NPUAgentNotReady leaves out, since no chip of theirs is known.
      - alert: NPUDriverNotLoaded
        expr: |
          npu_agent_ascend_present == 1 and on (job, instance) npu_agent_ready == 0
          unless on (job, instance)
          (machine_npu_nums > 0 or npu_agent_chip_offered or max_over_time(npu_agent_ready[1d]) == 1)
          unless on (job, instance) npu_agent_paused == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npudrivernotloaded"
          summary: "{{ $labels.instance }} has Ascend devices, and their driver has not loaded"

      - alert: NPUPolicyRefused
        expr: |
          npu_agent_policy_valid == 0 and on (job, instance) (machine_npu_nums > 0 or npu_agent_chip_offered)
          unless on (job, instance) npu_agent_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npupolicyrefused"
          summary: "The agent on {{ $labels.instance }} refuses a policy document"

      - alert: NPUStateNotStored
        expr: |
          npu_agent_state_stored == 0 and on (job, instance) (machine_npu_nums > 0 or npu_agent_chip_offered)
          unless on (job, instance) npu_agent_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npustatenotstored"
          summary: "The agent on {{ $labels.instance }} cannot write its state"

      - alert: NPUAttributionDown
        expr: |
          npu_agent_attribution_up == 0 and on (job, instance) (machine_npu_nums > 0 or npu_agent_chip_offered)
          unless on (job, instance) npu_agent_paused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npuattributiondown"
          summary: "The agent on {{ $labels.instance }} cannot tell which pod has each chip"

      - alert: NPUAPIErrors
        expr: |
          increase(npu_agent_api_errors_total[5m]) > 0
          unless on (job, instance) npu_agent_paused == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook_url: "docs/alerts.md#npuapierrors"
          summary: "Requests from {{ $labels.instance }} to the API server keep failing"
