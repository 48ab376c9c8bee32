{{- include "npu-agent.normalizeSettings" . }}
{{- $dra := dig "dra" false .Values.settings }}
{{- /* An upgrade that turns dra off would delete a class that an older chart made without the annotation. */}}
{{- $unprotected := false }}
{{- if and (not $dra) .Release.IsUpgrade (.Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass") }}
{{- $annotations := lookup "resource.k8s.io/v1" "DeviceClass" "" "npu.huawei.com" | dig "metadata" "annotations" dict }}
{{- $isOurs := eq (get $annotations "meta.helm.sh/release-name") .Release.Name }}
{{- $unprotected = and $isOurs (not (hasKey $annotations "helm.sh/resource-policy")) }}
{{- end }}
{{- if or $dra $unprotected }}
# A whole chip, or with a template in the claim's parameters, a vNPU that is made on it.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: npu.huawei.com
  annotations:
    # The vendor's DRA driver uses a class of this name too. Do not delete it while that runs.
    helm.sh/resource-policy: keep
spec:
  selectors:
    - cel:
        expression: device.driver == "npu.huawei.com" && device.attributes["npu.huawei.com"].type == "chip"
{{- end }}
{{- if $dra }}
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
