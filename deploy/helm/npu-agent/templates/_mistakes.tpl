{{/* What the schema cannot check. Each template gives the first mistake that it finds, or nothing. */}}

{{/* Takes an item of npu-agent.pools. */}}
{{- define "npu-agent.settingsMistake" -}}
{{- $settings := .Values.settings }}
{{- $mistakes := list }}
{{- range list "evict-slots" "host-root" "kubelet-root" "mock-dir" "node-name" "pod-resources-socket" "policy-dir" "tls-cert-file" "tls-key-file" "tls-client-ca-file" }}
{{- if hasKey $settings . }}
{{- $mistakes = append $mistakes (printf "settings.%s is set by the chart; see mock, kubeletRoot, policyFiles and tls" .) }}
{{- end }}
{{- end }}
{{- if and $settings.volcano (not (dig "mindcluster" true $settings)) }}
{{- $mistakes = append $mistakes "settings.volcano needs settings.mindcluster" }}
{{- end }}
{{- if and $settings.dra $settings.volcano }}
{{- $mistakes = append $mistakes "settings.dra and settings.volcano rule each other out" }}
{{- end }}
{{- /* A pool easily inherits one side of these. */}}
{{- $shares := not (regexMatch "^ *[+]?0*1 *$" (dig "share-count" 1 $settings | toString)) }}
{{- if and $shares $settings.dra }}
{{- $mistakes = append $mistakes "settings.dra and settings.share-count above 1 rule each other out" }}
{{- end }}
{{- if and $shares $settings.volcano (not (get $settings "soft-share-dir")) }}
{{- $mistakes = append $mistakes "settings.share-count above 1 needs settings.soft-share-dir, or settings.volcano off" }}
{{- end }}
{{- if ne (dig "container-recovery" "never" $settings) "never" }}
{{- $mistakes = append $mistakes "settings.container-recovery is for hosts without Kubernetes; see evict-pods and reset-when-busy" }}
{{- end }}
{{- $hasKubelet := has (dig "kubelet" true $settings | toString | trim | lower) (list "true" "yes" "y" "on" "1") }}
{{- if and (include "npu-agent.features" . | fromYaml).slots (not $hasKubelet) }}
{{- $mistakes = append $mistakes "settings.evict-pods and settings.reset-when-busy need settings.kubelet" }}
{{- end }}
{{- if and (eq (dig "reset-when-busy" "wait" $settings) "evict") (not (get $settings "evict-pods")) }}
{{- $mistakes = append $mistakes "settings.reset-when-busy=evict needs settings.evict-pods, as true or dry-run" }}
{{- end }}
{{- if not (get $settings "acceptance-test" | default "/" | toString | trim | isAbs) }}
{{- $mistakes = append $mistakes "settings.acceptance-test needs an absolute path" }}
{{- end }}
{{- /* Those that may stay need objects, rights or host files that not every cluster should get. */}}
{{- if and .Values.externalSettings (or (omit $settings "dra" "dynamic-vnpu" "evict-limit" "evict-pods" "host-health" "reset-when-busy" "soft-share-dir") .Values.policyFiles) }}
{{- $mistakes = append $mistakes "with externalSettings, settings and policyFiles belong in your own ConfigMap" }}
{{- end }}
{{- first $mistakes | default "" }}
{{- end }}

{{/* Takes an item of npu-agent.pools, and the whole list. */}}
{{- define "npu-agent.poolMistake" -}}
{{- $pool := index . 0 }}
{{- $pools := index . 1 }}
{{- $mistakes := list }}
{{- $usual := "/var/lib/npu-agent" }}
{{- if ne (dig "state-dir" $usual $pool.Values.settings | clean) (dig "state-dir" $usual (last $pools).Values.settings | clean) }}
{{- $mistakes = append $mistakes "settings.state-dir must be the release's, so that a node keeps its state when it changes pools" }}
{{- end }}
{{- if ne (include "npu-agent.evictLimit" $pool) (include "npu-agent.evictLimit" (last $pools)) }}
{{- $mistakes = append $mistakes "settings.evict-limit must be the release's, since all pools share its slots" }}
{{- end }}
{{- $changing := list "npu-agent.io/healthy" "npu-agent.io/largest-free-group" "npu-agent.io/work-must-leave" }}
{{- range $pools }}
{{- $labels := get .Values.settings "node-labels" }}
{{- if kindIs "map" $labels }}
{{- $labels = keys $labels }}
{{- end }}
{{- range join "," $labels | splitList "," }}
{{- $changing = append $changing (splitList "=" . | first | trim) }}
{{- end }}
{{- end }}
{{- range $label, $selected := $pool.selector }}
{{- $required := $pool.Values.nodeSelector | default dict }}
{{- if and (hasKey $required $label) (not (has (get $required $label | toString) $selected)) }}
{{- $mistakes = append $mistakes (printf "nodeSelector can match no node, since the release's nodeSelector requires another value of %s" $label) }}
{{- end }}
{{- if has $label $changing }}
{{- $mistakes = append $mistakes (printf "nodeSelector cannot use %s: the agents change that label, and would move their own nodes between pools" $label) }}
{{- end }}
{{- end }}
{{- first $mistakes | default "" }}
{{- end }}
