# Four chips, preferably on a node where four free ones can reach each other.
apiVersion: batch/v1
kind: Job
metadata:
  name: npu-job
spec:
  template:
    spec:
      restartPolicy: Never
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - {key: npu-agent.io/largest-free-group, operator: Gt, values: ["3"]}
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, "ls /dev/davinci[0-9]*"]
          resources:
            limits:
              huawei.com/Ascend910: 4
