{{- $shared := include "npu-agent.eviction" . | fromJson }}
{{- $namespace := .Release.Namespace }}
{{- $prefix := $shared.default.clusterName }}
{{- range $role := list (list "eviction" "pods/eviction" "create" $shared.eviction) (list "pod-status" "pods/status" "patch" $shared.podStatus) }}
{{- with $accounts := index $role 3 }}
{{- $name := printf "%s.%s" $prefix (index $role 0) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - apiGroups: [""]
    resources: [{{ index $role 1 }}]
    verbs: [{{ index $role 2 }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
{{ include "npu-agent.subjects" (list $namespace $accounts) }}
{{- end }}
{{- end }}
{{- if $shared.slots }}
{{- $set := include "npu-agent.slotSet" $shared.default }}
{{- range $shared.leases }}
---
# A slot of evict-limit. Its holder and times are not set here, so that an upgrade keeps them.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ . }}
  namespace: {{ $namespace | quote }}
  labels:
    app.kubernetes.io/name: {{ $set }}
spec:
  leaseDurationSeconds: 360
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $prefix }}.slots
  namespace: {{ $namespace | quote }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ join ", " $shared.leases }}]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $prefix }}.slots
  namespace: {{ $namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $prefix }}.slots}
{{ include "npu-agent.subjects" (list $namespace $shared.slots) }}
{{- end }}
