{{/* Takes an item of npu-agent.pools. The slots are the Leases NAME-0, NAME-1 and so on. */}}
{{- define "npu-agent.slotSet" -}}
{{ .installation }}-eviction
{{- end }}

{{/* Takes an item of npu-agent.pools. */}}
{{- define "npu-agent.evictLimit" -}}
{{ dig "evict-limit" 3 .Values.settings | toString | trim | atoi }}
{{- end }}

{{/*
What the pools share, as JSON. Takes the chart's own scope.

  default   the last item of npu-agent.pools, whose names the shared objects take
  leases    the names of the slots
  eviction, dryRunOnly, slots, podStatus
            the service accounts of the pools that have this item of npu-agent.features
*/}}
{{- define "npu-agent.eviction" -}}
{{- $pools := include "npu-agent.pools" . | fromJsonArray }}
{{- $shared := dict "default" (last $pools) "leases" list "eviction" list "dryRunOnly" list "slots" list "podStatus" list }}
{{- range $pool := $pools }}
{{- range $feature, $isOn := pick (include "npu-agent.features" $pool | fromYaml) "eviction" "dryRunOnly" "slots" "podStatus" }}
{{- if $isOn }}
{{- $_ := set $shared $feature (append (get $shared $feature) $pool.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- range include "npu-agent.evictLimit" $shared.default | atoi | until }}
{{- $_ := set $shared "leases" (append $shared.leases (printf "%s-%d" (include "npu-agent.slotSet" $shared.default) .)) }}
{{- end }}
{{- toJson $shared }}
{{- end }}

{{/* Takes a namespace and names of service accounts. Gives the subjects of a binding. */}}
{{- define "npu-agent.subjects" -}}
subjects:
{{- range index . 1 }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ index $ 0 | quote }}}
{{- end }}
{{- end }}

{{/* Takes the same. Gives a CEL expression for whether the request is from one of them. */}}
{{- define "npu-agent.isOneOf" -}}
{{- $users := list }}
{{- range index . 1 }}
{{- $users = append $users (printf "'system:serviceaccount:%s:%s'" (index $ 0) .) }}
{{- end -}}
request.userInfo.username in [{{ join ", " $users }}]
{{- end }}

{{/* Takes the name of a policy that has no parameters. */}}
{{- define "npu-agent.policyBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
