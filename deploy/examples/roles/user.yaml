# `kubectl npu why` for the group npu-users, within one namespace. Apply it with -n NAMESPACE.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: npu-user
rules:
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: npu-user
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: npu-user}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: npu-users}
