{{/*
The pools as a JSON list, in the order in which they get nodes. The last is `default`, which has the rest.
Each item serves as a template's scope:

  Values        the release's values, with the pool's laid over them
  Release       its Name and Namespace
  pool          the pool's name
  installation  see npu-agent.name
  name          the name of the pool's objects in the release's namespace
  clusterName   the name of its objects elsewhere, which no release in another namespace can have
  selector      a list of values for each node label
  earlier       the selectors of the pools before it
*/}}
{{- define "npu-agent.pools" -}}
{{- /* `helm upgrade --reuse-values` from an older chart has no `pools` at all. */}}
{{- $pools := .Values.pools | default dict }}
{{- if hasKey $pools "default" }}
{{- fail "pools.default cannot be set: the release's own values are those of the nodes in no other pool" }}
{{- end }}
{{- $order := list }}
{{- range $name, $pool := $pools }}
{{- if and $pool (dig "enabled" true ($pool | default dict)) }}
{{- $order = append $order (printf "%04d %s" (sub 1000 ($pool.priority | default 0)) $name) }}
{{- end }}
{{- end }}
{{- $installation := include "npu-agent.name" . }}
{{- $scopes := list }}
{{- $earlier := list }}
{{- range append (sortAlpha $order) "default" }}
{{- $poolName := splitList " " . | last }}
{{- $pool := get $pools $poolName | default dict }}
{{- $values := omit $.Values "pools" | toJson | fromJson }}
{{- include "npu-agent.overlay" (list $values (omit $pool "enabled" "nodeSelector" "priority") (list "pools" $poolName)) }}
{{- range $file, $text := $pool.policyFiles }}
{{- if not $text }}
{{- $_ := unset $values.policyFiles $file }}
{{- end }}
{{- end }}
{{- $selector := dict }}
{{- range $label, $wanted := $pool.nodeSelector }}
{{- $_ := set $selector $label (kindIs "slice" $wanted | ternary $wanted (list $wanted)) }}
{{- end }}
{{- $name := empty $pool | ternary $installation (printf "%s-pool-%s" $installation $poolName) }}
{{- $scope := dict "Values" $values "Release" (pick $.Release "Name" "Namespace") "pool" $poolName "installation" $installation }}
{{- $_ := set $scope "name" $name }}
{{- $_ := set $scope "clusterName" (eq $installation "npu-agent" | ternary $name (printf "%s.%s" $name $.Release.Namespace)) }}
{{- $_ := set $scope "selector" $selector }}
{{- $_ := set $scope "earlier" $earlier }}
{{- include "npu-agent.normalizeSettings" $scope }}
{{- $scopes = append $scopes $scope }}
{{- $earlier = append $earlier $selector }}
{{- end }}
{{- toJson $scopes }}
{{- end }}

{{/*
Takes a map, a map to lay over it, and the list of keys that leads to the second. Changes the first.

Maps are merged, and any other value replaces, as does an empty map inside a value such as `settings`.
Helm's own `merge` would let the lower value through where the upper one is false or empty.
Null is refused, because Helm 3 drops it at every second `helm upgrade --reuse-values`.
*/}}
{{- define "npu-agent.overlay" -}}
{{- $lower := index . 0 }}
{{- $parents := index . 2 }}
{{- $isInsideValue := gt (len $parents) 2 }}
{{- range $key, $value := index . 1 }}
{{- $path := append $parents $key }}
{{- if has (last $parents) (list "levels" "metric-groups") }}
{{- /* A fault code or a group has several spellings, and must not end up in the map twice. */}}
{{- range $other := keys $lower }}
{{- if eq (include "npu-agent.plainKey" $other) (include "npu-agent.plainKey" $key) }}
{{- $_ := unset $lower $other }}
{{- end }}
{{- end }}
{{- end }}
{{- if kindIs "invalid" $value }}
{{- fail (printf `%s has no value. Leave it out to use the release's, or give one, such as false, "", [] or {}` (join "." $path)) }}
{{- else if and (kindIs "map" $value) (or $value (not $isInsideValue)) }}
{{- if not (kindIs "map" (get $lower $key)) }}
{{- $_ := set $lower $key dict }}
{{- end }}
{{- include "npu-agent.overlay" (list (get $lower $key) $value $path) }}
{{- else }}
{{- $_ := set $lower $key $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "npu-agent.plainKey" -}}
{{- regexReplaceAll "^(0x)?0*" (trim . | lower) "" }}
{{- end }}
