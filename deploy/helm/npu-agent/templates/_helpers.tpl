{{/* Names are fixed: a node has room for one agent. */}}
{{- define "npu-agent.metadata" -}}
name: npu-agent
namespace: {{ .Release.Namespace | quote }}
labels:
  app.kubernetes.io/name: npu-agent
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
  # The rules and the dashboard take the instance to be the node.
  relabelings:
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_node_name]
      targetLabel: instance
{{- end }}
