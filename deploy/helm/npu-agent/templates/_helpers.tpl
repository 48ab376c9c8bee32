{{/* The scope of every template in this file is an item of npu-agent.pools. */}}

{{- define "npu-agent.metadata" -}}
name: {{ .name }}
namespace: {{ .Release.Namespace | quote }}
labels:
  app.kubernetes.io/name: {{ .name }}
{{- end }}

{{/*
On each DaemonSet and its pods. app.kubernetes.io/name cannot be common to the pools: the DaemonSet npu-agent
selects by it alone, and a selector cannot be changed.
*/}}
{{- define "npu-agent.poolLabels" -}}
npu-agent.io/agent: {{ .installation }}
npu-agent.io/pool: {{ .pool | quote }}
{{- end }}

{{/* Selects the pods of all pools. Without pools it also selects those of an older chart, during a rollout. */}}
{{- define "npu-agent.allPods" -}}
{{ empty .earlier | ternary "app.kubernetes.io/name" "npu-agent.io/agent" }}: {{ .installation }}
{{- end }}

{{/* The agent takes many spellings of a value. This rewrites those that the templates test. */}}
{{- define "npu-agent.normalizeSettings" -}}
{{- $settings := .Values.settings | default dict }}
{{- $_ := set .Values "settings" $settings }}
{{- range $key, $value := $settings }}
{{- $text := toString $value | trim | lower }}
{{- if kindIs "invalid" $value }}
{{- $_ := unset $settings $key }}
{{- else if has $key (list "dra" "dynamic-vnpu" "host-health" "mindcluster" "volcano") }}
{{- $_ := set $settings $key (has $text (list "true" "yes" "y" "on" "1")) }}
{{- else if and (eq $key "evict-pods") (ne $text "dry-run") }}
{{- $_ := set $settings $key (has $text (list "true" "yes" "y" "on" "1")) }}
{{- else if has $key (list "container-recovery" "evict-pods" "inject" "reset-when-busy") }}
{{- $_ := set $settings $key $text }}
{{- end }}
{{- end }}
{{- end }}

{{/* Which features need their mounts and RBAC. */}}
{{- define "npu-agent.features" -}}
{{- $settings := .Values.settings }}
{{- $mindcluster := dig "mindcluster" true $settings }}
{{- $volcano := or .Values.externalSettings (dig "volcano" false $settings) }}
{{- $dra := or .Values.externalSettings (dig "dra" false $settings) }}
mindcluster: {{ $mindcluster }}
volcano: {{ $volcano }}
jobFiles: {{ and $mindcluster (or $volcano .Values.jobFiles) }}
dra: {{ $dra }}
nodeInfo: {{ and $mindcluster (dig "host-health" false $settings) }}
cdi: {{ or $dra .Values.cleanup (eq (dig "inject" "auto" $settings) "cdi") }}
{{- /* externalSettings implies none of these. */}}
{{- $evictPods := dig "evict-pods" false $settings | toString }}
{{- $whenBusy := dig "reset-when-busy" "wait" $settings }}
{{- $serves := not .Values.cleanup }}
eviction: {{ and $serves (ne $evictPods "false") }}
dryRunOnly: {{ eq $evictPods "dry-run" }}
slots: {{ and $serves (or (ne $evictPods "false") (ne $whenBusy "wait")) }}
podStatus: {{ and $serves (or (ne $evictPods "false") (not (empty .Values.readinessGate))) }}
{{- end }}

{{/* Unlike the others, this takes the chart's own scope. */}}
{{- define "npu-agent.hasAdmissionPolicy" -}}
{{- $choice := toString .Values.admissionPolicy }}
{{- $possible := .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" }}
{{- if or (eq $choice "true") (and (eq $choice "auto") $possible) }}true{{ end }}
{{- end }}

{{- define "npu-agent.port" -}}
{{ dig "listen" ":8082" .Values.settings | splitList ":" | last }}
{{- end }}

{{- define "npu-agent.endpoint" -}}
- port: http
  interval: {{ .Values.monitoring.interval }}
  {{- if .Values.tls.secretName }}
  scheme: https
  tlsConfig: {{ toJson .Values.monitoring.tlsConfig }}
  {{- end }}
  {{- if .Values.monitoring.honorLabels }}
  honorLabels: true
  {{- end }}
  # The rules and the dashboard take the instance to be the node.
  relabelings:
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_node_name]
      targetLabel: instance
{{- end }}
