# One chip. Other models are huawei.com/Ascend310P, huawei.com/Ascend310 and huawei.com/npu.
apiVersion: v1
kind: Pod
metadata:
  name: npu-pod
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/davinci[0-9]*; exec sleep 86400"]
      resources:
        limits:
          huawei.com/Ascend910: 1
