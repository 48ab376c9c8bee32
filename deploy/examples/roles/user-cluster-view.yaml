# In addition to user.yaml, this lets `kubectl npu why` judge each node. It shows nothing of other
# namespaces. To name their pods too, add `list` on pods, which also shows those pods' variables.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: npu-user-cluster-view
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: npu-user-cluster-view
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: npu-user-cluster-view}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: npu-users}
