# A vNPU of a 910B that is made for the pod and destroyed after it. Needs the setting dynamic-vnpu.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: new-vnpu
spec:
  spec:
    devices:
      requests:
        - name: chip
          exactly:
            deviceClassName: npu.huawei.com
            selectors:
              - cel:
                  expression: has(device.attributes["npu.huawei.com"].makes_vir05_1c_16g)
      config:
        - opaque:
            driver: npu.huawei.com
            parameters:
              apiVersion: npu-agent.io/v1
              kind: NpuConfig
              template: vir05_1c_16g
---
apiVersion: v1
kind: Pod
metadata:
  name: new-vnpu
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: npu
      resourceClaimTemplateName: new-vnpu
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev/davinci[0-9]*; exec sleep 86400"]
      resources:
        claims:
          - name: npu
