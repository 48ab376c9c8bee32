# Every `kubectl npu` command, for the group npu-operators.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: npu-operator
rules:
  - apiGroups: [""]
    resources: [nodes, pods, events]
    verbs: [get, list]
  # `why` looks for the driver's errors in a pod's log.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceslices]
    verbs: [get, list]
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: npu-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: npu-operator}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: npu-operators}
---
# For --node, in each namespace that has agents. The agent is privileged, so this amounts to root on
# its nodes, and RBAC cannot limit it to the agent's pods. A namespace of the agent's own is safer.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: npu-operator-exec
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: npu-operator-exec
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: npu-operator-exec}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: npu-operators}
---
# The device-info ConfigMaps are always in kube-system.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: npu-operator-device-info
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: npu-operator-device-info
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: npu-operator-device-info}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: npu-operators}
