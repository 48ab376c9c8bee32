# One of the vNPUs that an administrator has made.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: static-vnpu
spec:
  spec:
    devices:
      requests:
        - name: vnpu
          exactly:
            deviceClassName: vnpu.huawei.com
---
apiVersion: v1
kind: Pod
metadata:
  name: static-vnpu
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: npu
      resourceClaimTemplateName: static-vnpu
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/davinci[0-9]*; exec sleep 86400"]
      resources:
        claims:
          - name: npu
