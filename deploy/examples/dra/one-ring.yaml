# Two chips on one ring. Kubelet 1.34 shows their health only if the pod calls the claim by its own name.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: one-ring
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
    - name: one-ring
      resourceClaimName: one-ring
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/davinci[0-9]*; exec sleep 86400"]
      resources:
        claims:
          - name: one-ring
