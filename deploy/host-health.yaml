# Generated from helm/npu-agent by `UPDATE_DOCS=1 cargo test --test cluster generated`.
---
# For mindx-dl-nodeinfo-<node> and mindx-dl-node-fault-config. RBAC cannot match a prefix.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: npu-agent
  namespace: mindx-dl
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: npu-agent
  namespace: mindx-dl
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: npu-agent}
subjects:
  - {kind: ServiceAccount, name: npu-agent, namespace: "kube-system"}
