apiVersion: v1
kind: ServiceAccount
metadata:
  name: npu-agent
  namespace: kube-system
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
  - {kind: ServiceAccount, name: npu-agent, namespace: kube-system}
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
    verbs: [create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: npu-agent
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: npu-agent}
subjects:
  - {kind: ServiceAccount, name: npu-agent, namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: npu-agent
  namespace: kube-system
  labels:
    app.kubernetes.io/name: npu-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: npu-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: npu-agent
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8082"
    spec:
      priorityClassName: system-node-critical
      serviceAccountName: npu-agent
      enableServiceLinks: false
      # The driver names a chip's processes by their host PIDs.
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: npu-agent
          image: npu-agent:0.1.0
          imagePullPolicy: IfNotPresent
          command: [npu-agent, run]
          env:
            - name: NPU_AGENT_HOST_ROOT
              value: /host
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: http
              containerPort: 8082
          # Otherwise the driver would claim the chips for this container and lock workloads out.
          securityContext:
            privileged: true
          # The default is under /dev, which is the host's here.
          terminationMessagePath: /run/termination-log
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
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
            # The library reads files of its own from here.
            - name: driver
              mountPath: /usr/local/Ascend
              readOnly: true
            - name: state
              mountPath: /var/lib/npu-agent
            - name: settings
              mountPath: /etc/npu-agent
              readOnly: true
            - name: reset-files
              mountPath: /user/restore/reset
            - name: trace-files
              mountPath: /user/cluster-info/datatrace-config
            - name: device-plugins
              mountPath: /var/lib/kubelet/device-plugins
            - name: pod-resources
              mountPath: /var/lib/kubelet/pod-resources
              readOnly: true
      volumes:
        - name: host
          hostPath:
            path: /
        - name: dev
          hostPath:
            path: /dev
        - name: driver
          hostPath:
            path: /usr/local/Ascend
            type: DirectoryOrCreate
        - name: state
          hostPath:
            path: /var/lib/npu-agent
            type: DirectoryOrCreate
        # Its keys are file names: config.yaml, faultCode.json and so on.
        - name: settings
          configMap:
            name: npu-agent
            optional: true
        - name: reset-files
          hostPath:
            path: /user/restore/reset
            type: DirectoryOrCreate
        - name: trace-files
          hostPath:
            path: /user/cluster-info/datatrace-config
            type: DirectoryOrCreate
        - name: device-plugins
          hostPath:
            path: /var/lib/kubelet/device-plugins
        - name: pod-resources
          hostPath:
            path: /var/lib/kubelet/pod-resources
