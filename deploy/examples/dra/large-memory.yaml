# One chip with at least 64 GiB.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: large-memory
spec:
  spec:
    devices:
      requests:
        - name: chip
          exactly:
            deviceClassName: npu.huawei.com
            selectors:
              - cel:
                  expression: >-
                    has(device.capacity["npu.huawei.com"].memory) &&
                    device.capacity["npu.huawei.com"].memory.compareTo(quantity("64Gi")) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: large-memory
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: npu
      resourceClaimTemplateName: large-memory
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/davinci[0-9]*; exec sleep 86400"]
      resources:
        claims:
          - name: npu
