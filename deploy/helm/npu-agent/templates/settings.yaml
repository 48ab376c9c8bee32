{{- $settings := .Values.settings }}
{{- range list "host-root" "mock-dir" "node-name" "pod-resources-socket" "policy-dir" "tls-cert-file" "tls-key-file" "tls-client-ca-file" }}
{{- if hasKey $settings . }}
{{- fail (printf "settings.%s is set by the chart; see mock, kubeletRoot, policyFiles and tls" .) }}
{{- end }}
{{- end }}
{{- if and $settings.volcano (not (dig "mindcluster" true $settings)) }}
{{- fail "settings.volcano needs settings.mindcluster" }}
{{- end }}
{{- if and .Values.tls.clientCertificates (not .Values.tls.secretName) }}
{{- fail "tls.clientCertificates needs tls.secretName" }}
{{- end }}
{{- if or $settings .Values.policyFiles }}
{{- if .Values.externalSettings }}
{{- fail "with externalSettings, settings and policyFiles belong in your own ConfigMap" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "npu-agent.metadata" . | nindent 2 }}
data:
  {{- merge (dict "config.yaml" (toYaml $settings)) .Values.policyFiles | toYaml | nindent 2 }}
{{- end }}
