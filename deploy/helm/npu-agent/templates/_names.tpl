{{/*
The name of this installation, which begins the name of each of its objects.

It is npu-agent whatever the release is called, unless another release already has that name. A release
that once took a name of its own keeps it. Look-ups find nothing under `helm template`.
*/}}
{{- define "npu-agent.name" -}}
{{- $suffix := eq .Release.Name "npu-agent" | ternary .Release.Namespace (trimPrefix "npu-agent-" .Release.Name) }}
{{- if or (gt (len $suffix) 26) (contains "." $suffix) }}
{{- $suffix = printf "%s-%s" (replace "." "-" $suffix | trunc 17) (sha256sum $suffix | trunc 8) }}
{{- end }}
{{- $own := printf "npu-agent-%s" $suffix }}
{{- $release := printf "%s/%s" .Release.Namespace .Release.Name }}
{{- if .Values.fullnameOverride }}
{{- .Values.fullnameOverride }}
{{- else if eq (include "npu-agent.releaseOfClusterRole" (printf "%s.%s" $own .Release.Namespace)) $release }}
{{- $own }}
{{- else if has (include "npu-agent.releaseOfClusterRole" "npu-agent") (list "" $release) }}
{{- "npu-agent" }}
{{- else }}
{{- $own }}
{{- end }}
{{- end }}

{{- define "npu-agent.releaseOfClusterRole" -}}
{{- include "npu-agent.releaseOf" (lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" .) }}
{{- end }}

{{/* NAMESPACE/NAME of the Helm release that owns an object, or nothing. */}}
{{- define "npu-agent.releaseOf" -}}
{{- $annotations := dig "metadata" "annotations" dict . }}
{{- with get $annotations "meta.helm.sh/release-name" }}
{{- get $annotations "meta.helm.sh/release-namespace" }}/{{ . }}
{{- end }}
{{- end }}
