{{- $monitoring := .Values.monitoring }}
{{- /* One of each serves all pools, and has the name of the default pool. */}}
{{- with include "npu-agent.pools" . | fromJsonArray | last }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "npu-agent.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "npu-agent.allPods" . | nindent 4 }}
  ports:
    - name: http
      port: {{ include "npu-agent.port" . }}
      targetPort: http
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "npu-agent.metadata" . | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .name }}
  endpoints:
    {{- include "npu-agent.endpoint" . | nindent 4 }}
{{- end }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "npu-agent.metadata" . | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "npu-agent.allPods" . | nindent 6 }}
  podMetricsEndpoints:
    {{- include "npu-agent.endpoint" . | nindent 4 }}
{{- end }}
{{- if $monitoring.rules }}
{{- $runbook := $monitoring.runbookUrl | default "docs/alerts.md" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "npu-agent.metadata" . | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | replace "docs/alerts.md#" (print $runbook "#") | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: {{ .name }}
    grafana_dashboard: "1"
data:
  npu-agent.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
