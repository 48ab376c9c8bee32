# A chip for each replica, of one model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: npu-service
spec:
  replicas: 2
  # A new replica may need the chip of an old one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: npu-service}
  template:
    metadata:
      labels: {app: npu-service}
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector:
        node.kubernetes.io/npu.chip.name: 910B3
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "86400"]
          resources:
            limits:
              huawei.com/Ascend910: 1
