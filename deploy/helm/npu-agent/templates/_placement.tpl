{{/*
A pool's affinity as JSON: the release's, narrowed to the nodes that match the pool's selector and no
earlier pool's. So no node is in two pools.

A term is a map from a label to its operator, In or NotIn, and values. A node needs to match one term.
*/}}
{{- define "npu-agent.affinity" -}}
{{- $affinity := .Values.affinity | default dict | deepCopy }}
{{- if or .selector .earlier }}
{{- $own := dict }}
{{- range $label, $values := .selector }}
{{- $_ := set $own $label (dict "operator" "In" "values" $values) }}
{{- end }}
{{- $terms := list $own }}
{{- range $selector := .earlier }}
{{- $remaining := list }}
{{- range $term := $terms }}
{{- $remaining = concat $remaining (include "npu-agent.subtract" (list $term $selector) | fromJsonArray) }}
{{- end }}
{{- $terms = $remaining }}
{{- if gt (len $terms) 64 }}
{{- fail (printf "pool %s would need over 64 terms of node affinity to stay off the other pools' nodes; select the pools by fewer labels" $.pool) }}
{{- end }}
{{- end }}
{{- if not $terms }}
{{- fail (printf "pools.%s can get no node, since other pools come first for all that it selects; raise its priority" .pool) }}
{{- end }}

{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $nodeAffinity := $affinity.nodeAffinity | default dict }}
{{- $givenTerms := get (get $nodeAffinity $required | default dict) "nodeSelectorTerms" }}
{{- $combined := list }}
{{- range $given := $givenTerms | default (list dict) }}
{{- if and $givenTerms (not $given.matchExpressions) (not $given.matchFields) }}
{{- /* An empty term matches no node, and would match some if it were added to. */}}
{{- $combined = append $combined $given }}
{{- else }}
{{- range $term := $terms }}
{{- $expressions := $given.matchExpressions | default list }}
{{- range $label, $rule := $term }}
{{- $expressions = append $expressions (dict "key" $label "operator" $rule.operator "values" (sortAlpha $rule.values)) }}
{{- end }}
{{- $combined = append $combined (set (deepCopy $given) "matchExpressions" $expressions) }}
{{- end }}
{{- end }}
{{- end }}
{{- $_ := set $affinity "nodeAffinity" (set $nodeAffinity $required (dict "nodeSelectorTerms" $combined)) }}
{{- end }}
{{- toJson $affinity }}
{{- end }}

{{/*
Takes a term and a selector. Gives a JSON list of terms for the nodes that match the term and not the selector:
those that fail the selector's first label, those that pass it and fail the second, and so on.

A term that shares no node with the selector comes back unchanged, so that a new pool restarts only
the pools that it can take nodes from.
*/}}
{{- define "npu-agent.subtract" -}}
{{- $term := index . 0 }}
{{- $passing := deepCopy $term }}
{{- $pieces := list }}
{{- $overlaps := true }}
{{- range $label, $selected := index . 1 }}
{{- $rule := get $term $label | default (dict "operator" "NotIn" "values" list) }}
{{- $isIn := eq $rule.operator "In" }}
{{- $inside := list }}
{{- $outside := $rule.values }}
{{- range $value := $selected }}
{{- if eq (has $value $rule.values) $isIn }}
{{- $inside = append $inside $value }}
{{- $outside = $isIn | ternary (without $outside $value) (append $outside $value) }}
{{- end }}
{{- end }}
{{- if not $inside }}
{{- $overlaps = false }}
{{- else if $outside }}
{{- $pieces = append $pieces (set (deepCopy $passing) $label (dict "operator" $rule.operator "values" $outside)) }}
{{- end }}
{{- $_ := set $passing $label (dict "operator" "In" "values" $inside) }}
{{- end }}
{{- $overlaps | ternary $pieces (list $term) | toJson }}
{{- end }}
