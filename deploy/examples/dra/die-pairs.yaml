# Two whole cards of an A3. Each card is a request of its own, since a constraint makes all of its devices match.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: die-pairs
spec:
  devices:
    requests:
      - name: first
        exactly:
          deviceClassName: npu.huawei.com
          count: 2
      - name: second
        exactly:
          deviceClassName: npu.huawei.com
          count: 2
    constraints:
      - requests: [first]
        matchAttribute: npu.huawei.com/module
      - requests: [second]
        matchAttribute: npu.huawei.com/module
---
apiVersion: v1
kind: Pod
metadata:
  name: die-pairs
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: die-pairs
      resourceClaimName: die-pairs
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/davinci[0-9]*; exec sleep 86400"]
      resources:
        claims:
          - name: die-pairs
