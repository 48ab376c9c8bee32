{{- if and .Values.tls.clientCertificates (not .Values.tls.secretName) }}
{{- fail "tls.clientCertificates needs tls.secretName" }}
{{- end }}
{{- $pools := include "npu-agent.pools" . | fromJsonArray }}
{{- /* The default pool first, so that a mistake in the release's values is not blamed on a pool. */}}
{{- range reverse $pools }}
{{- $mistake := or (include "npu-agent.settingsMistake" .) (include "npu-agent.poolMistake" (list . $pools)) }}
{{- if $mistake }}
{{- fail (empty .selector | ternary $mistake (printf "in pool %s, %s" .pool $mistake)) }}
{{- end }}
{{- if and (not .Values.externalSettings) (or .Values.settings .Values.policyFiles) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "npu-agent.metadata" . | nindent 2 }}
data:
  {{- merge (dict "config.yaml" (toYaml .Values.settings)) .Values.policyFiles | toYaml | nindent 2 }}
{{- end }}
{{- end }}
