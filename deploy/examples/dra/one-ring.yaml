# Two chips on one ring.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-ring
spec:
  spec:
    devices:
      requests:
        - name: chips
          exactly:
            deviceClassName: npu.huawei.com
            count: 2
      constraints:
        - matchAttribute: npu.huawei.com/hccsGroup
---
apiVersion: v1
kind: Pod
metadata:
  name: one-ring
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: npu
      resourceClaimTemplateName: one-ring
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/davinci[0-9]*; exec sleep 86400"]
      resources:
        claims:
          - name: npu
