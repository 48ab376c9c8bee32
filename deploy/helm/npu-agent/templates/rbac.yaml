{{- range include "npu-agent.pools" . | fromJsonArray }}
{{- $on := include "npu-agent.features" . | fromYaml }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "npu-agent.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .clusterName }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [{{ if $on.volcano }}get, {{ end }}list, watch{{ if $on.mindcluster }}, patch{{ end }}]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if $on.dra }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: {{ ternary "[list, delete]" "[list, watch, create, update]" .Values.cleanup }}
  {{- if not .Values.cleanup }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  {{- end }}
  {{- end }}
  {{- if $on.jobFiles }}
  # Policy, and the ConfigMaps of the jobs on the node, which may be in any namespace.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  {{- else if $on.mindcluster }}
  # Not in a Role, since ClusterD's namespace may not exist.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [clusterd-config-cm]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .clusterName }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .clusterName }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ .Release.Namespace | quote }}}
{{- if or $on.mindcluster .Values.cleanup }}
---
# For mindx-dl-deviceinfo-<node>. RBAC cannot match a prefix.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .clusterName }}
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: {{ ternary "[list, delete]" "[list, watch, create, update]" .Values.cleanup }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .clusterName }}
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .clusterName }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- end }}
