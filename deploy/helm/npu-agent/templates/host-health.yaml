{{- $pools := list }}
{{- range include "npu-agent.pools" . | fromJsonArray }}
{{- if (include "npu-agent.features" . | fromYaml).nodeInfo }}
{{- $pools = append $pools . }}
{{- end }}
{{- end }}
{{- if $pools }}
{{- /*
ClusterD lives in this namespace. Look-ups find nothing under `helm template`, so it stays out of
manifests, which `kubectl delete -f` would delete whatever their annotations say.
*/}}
{{- $inCluster := lookup "v1" "Namespace" "" "kube-system" }}
{{- if and $inCluster (ne .Release.Namespace "mindx-dl") (not (lookup "v1" "Namespace" "" "mindx-dl")) }}
apiVersion: v1
kind: Namespace
metadata:
  name: mindx-dl
  annotations:
    # MindCluster's own components may move in later.
    helm.sh/resource-policy: keep
{{- end }}
{{- end }}
{{- range $pools }}
---
# For mindx-dl-nodeinfo-<node> and mindx-dl-node-fault-config. RBAC cannot match a prefix.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .clusterName }}
  namespace: mindx-dl
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: {{ ternary "[list, delete]" "[list, watch, create, update, delete]" .Values.cleanup }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .clusterName }}
  namespace: mindx-dl
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .clusterName }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
