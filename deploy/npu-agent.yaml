# Generated from helm/npu-agent by `UPDATE_DOCS=1 cargo test --test cluster generated`.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: npu-agent
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: npu-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: npu-agent
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # Policy, and the ConfigMaps of the jobs on the node, which may be in any namespace.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: npu-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: npu-agent}
subjects:
  - {kind: ServiceAccount, name: npu-agent, namespace: "kube-system"}
---
# For mindx-dl-deviceinfo-<node>. RBAC cannot match a prefix.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: npu-agent
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: npu-agent
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: npu-agent}
subjects:
  - {kind: ServiceAccount, name: npu-agent, namespace: "kube-system"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: npu-agent
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: npu-agent
    npu-agent.io/agent: npu-agent
    npu-agent.io/pool: "default"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: npu-agent
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # No maxSurge: a second agent would only wait for the first one's lock, and 1.20 refuses the field.
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: npu-agent
        npu-agent.io/agent: npu-agent
        npu-agent.io/pool: default
      annotations:
        prometheus.io/port: "8082"
        prometheus.io/scheme: http
        prometheus.io/scrape: "true"
    spec:
      priorityClassName: "system-node-critical"
      serviceAccountName: npu-agent
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      # The driver names a chip's processes by their host PIDs.
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: npu-agent
          image: "npu-agent:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -ec
            # The driver and UMDK read files of their own from two folders. Mounts would make them on every host.
            # A reset opens custom_process.cfg for writing, and fails on the read-only one under /host.
            # It looks in /host-etc first, and an empty file there names no process for it to kill.
            - |
              mkdir -p /usr/local /usr/lib64 /host-etc
              [ -e /usr/local/Ascend ] || ln -s /host/usr/local/Ascend /usr/local/
              [ -e /usr/lib64/urma ] || ln -s /host/usr/lib64/urma /usr/lib64/
              [ -e /host-etc/custom_process.cfg ] || touch /host-etc/custom_process.cfg
              exec npu-agent run
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NPU_AGENT_HOST_ROOT
              value: /host
          securityContext:
            # Otherwise the driver would claim the chips for this container and lock workloads out.
            privileged: true
          # The default is under /dev, which may be the host's here.
          terminationMessagePath: /run/termination-log
          resources:
            requests:
              cpu: 100m
              memory: 32Mi
          ports:
            - name: http
              containerPort: 8082
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
              scheme: HTTP
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
              scheme: HTTP
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - name: host
              mountPath: /host
              readOnly: true
              mountPropagation: HostToContainer
            # A container's own /dev is a copy made at its start, without chips that come up later.
            - name: dev
              mountPath: /dev
            - name: state
              mountPath: /var/lib/npu-agent
            - name: settings
              mountPath: /etc/npu-agent
              readOnly: true
            - name: device-plugins
              mountPath: /var/lib/kubelet/device-plugins
            - name: pod-resources
              mountPath: /var/lib/kubelet/pod-resources
              readOnly: true
            - name: plugins-registry
              mountPath: /var/lib/kubelet/plugins_registry
            - name: reset-files
              mountPath: /user/restore/reset
            - name: trace-files
              mountPath: /user/cluster-info/datatrace-config
            - name: cdi
              mountPath: /var/run/cdi
      volumes:
        - name: host
          hostPath:
            path: /
        - name: dev
          hostPath:
            path: /dev
        - name: state
          hostPath:
            path: /var/lib/npu-agent
            type: DirectoryOrCreate
        # Its keys are file names: config.yaml, faultCode.json and so on.
        - name: settings
          configMap:
            name: npu-agent
            optional: true
        - name: device-plugins
          hostPath:
            path: /var/lib/kubelet/device-plugins
            type: Directory
        - name: pod-resources
          hostPath:
            path: /var/lib/kubelet/pod-resources
        - name: plugins-registry
          hostPath:
            path: /var/lib/kubelet/plugins_registry
        - name: reset-files
          hostPath:
            path: /user/restore/reset
            type: DirectoryOrCreate
        - name: trace-files
          hostPath:
            path: /user/cluster-info/datatrace-config
            type: DirectoryOrCreate
        - name: cdi
          hostPath:
            path: /var/run/cdi
            type: DirectoryOrCreate
