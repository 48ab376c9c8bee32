{{- $on := include "npu-agent.features" . | fromYaml }}
{{- if $on.nodeInfo }}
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
---
{{- end }}
# For mindx-dl-nodeinfo-<node> and mindx-dl-node-fault-config. RBAC cannot match a prefix.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: npu-agent
  namespace: mindx-dl
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: {{ ternary "[list, delete]" "[list, watch, create, update, delete]" .Values.cleanup }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: npu-agent
  namespace: mindx-dl
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: npu-agent}
subjects:
  - {kind: ServiceAccount, name: npu-agent, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
