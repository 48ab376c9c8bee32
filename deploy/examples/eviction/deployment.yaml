# A replica whose chip fails leaves the Service at once, and is then replaced on another chip.
# It needs the chart's values `readinessGate: true` and `settings.evict-pods: true`. Without the first,
# these pods never become Ready.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: npu-chat
spec:
  replicas: 2
  # A new replica may need the chip of an old one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: npu-chat}
  template:
    metadata:
      labels: {app: npu-chat}
    spec:
      readinessGates:
        - conditionType: npu-agent.io/chips-healthy
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
          resources:
            limits:
              huawei.com/Ascend910: 1
---
apiVersion: v1
kind: Service
metadata:
  name: npu-chat
spec:
  selector: {app: npu-chat}
  ports:
    - port: 8080
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: npu-chat
spec:
  selector:
    matchLabels: {app: npu-chat}
  minAvailable: 1
  # The gate makes a pod on a faulty chip not Ready. By default, the budget would then protect it
  # whenever too few other replicas are Ready.
  unhealthyPodEvictionPolicy: AlwaysAllow
