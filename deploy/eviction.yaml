# Generated from helm/npu-agent by `UPDATE_DOCS=1 cargo test --test cluster generated`.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: npu-agent.eviction
rules:
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: npu-agent.pod-status
rules:
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: npu-agent.eviction
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: npu-agent.eviction}
subjects:
  - {kind: ServiceAccount, name: npu-agent, namespace: "kube-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: npu-agent.pod-status
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: npu-agent.pod-status}
subjects:
  - {kind: ServiceAccount, name: npu-agent, namespace: "kube-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: npu-agent.slots
  namespace: "kube-system"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [npu-agent-eviction-0, npu-agent-eviction-1, npu-agent-eviction-2]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: npu-agent.slots
  namespace: "kube-system"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: npu-agent.slots}
subjects:
  - {kind: ServiceAccount, name: npu-agent, namespace: "kube-system"}
---
# A slot of evict-limit. Its holder and times are not set here, so that an upgrade keeps them.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: npu-agent-eviction-0
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: npu-agent-eviction
spec:
  leaseDurationSeconds: 360
---
# A slot of evict-limit. Its holder and times are not set here, so that an upgrade keeps them.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: npu-agent-eviction-1
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: npu-agent-eviction
spec:
  leaseDurationSeconds: 360
---
# A slot of evict-limit. Its holder and times are not set here, so that an upgrade keeps them.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: npu-agent-eviction-2
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: npu-agent-eviction
spec:
  leaseDurationSeconds: 360
