{{- include "npu-agent.normalizeSettings" . }}
{{- $settings := .Values.settings }}
{{- range list "host-root" "kubelet-root" "mock-dir" "node-name" "pod-resources-socket" "policy-dir" "tls-cert-file" "tls-key-file" "tls-client-ca-file" }}
{{- if hasKey $settings . }}
{{- fail (printf "settings.%s is set by the chart; see mock, kubeletRoot, policyFiles and tls" .) }}
{{- end }}
{{- end }}
{{- if and $settings.volcano (not (dig "mindcluster" true $settings)) }}
{{- fail "settings.volcano needs settings.mindcluster" }}
{{- end }}
{{- if and $settings.dra $settings.volcano }}
{{- fail "settings.dra and settings.volcano rule each other out" }}
{{- end }}
{{- if and .Values.tls.clientCertificates (not .Values.tls.secretName) }}
{{- fail "tls.clientCertificates needs tls.secretName" }}
{{- end }}
{{- if .Values.externalSettings }}
{{- /* These need objects or host files that not every cluster should get. */}}
{{- if or (omit $settings "dra" "dynamic-vnpu" "host-health" "soft-share-dir") .Values.policyFiles }}
{{- fail "with externalSettings, settings and policyFiles belong in your own ConfigMap" }}
{{- end }}
{{- else if or $settings .Values.policyFiles }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "npu-agent.metadata" . | nindent 2 }}
data:
  {{- merge (dict "config.yaml" (toYaml $settings)) .Values.policyFiles | toYaml | nindent 2 }}
{{- end }}
