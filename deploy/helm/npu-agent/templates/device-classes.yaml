{{- include "npu-agent.normalizeSettings" . }}
{{- if dig "dra" false .Values.settings }}
# A whole chip, or with a template in the claim's parameters, a vNPU that is made on it.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: npu.huawei.com
spec:
  selectors:
    - cel:
        expression: device.driver == "npu.huawei.com" && device.attributes["npu.huawei.com"].type == "chip"
---
# A vNPU that an administrator has made.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: vnpu.huawei.com
spec:
  selectors:
    - cel:
        expression: device.driver == "npu.huawei.com" && device.attributes["npu.huawei.com"].type == "vnpu"
{{- end }}
