{{- $dra := false }}
{{- range include "npu-agent.pools" . | fromJsonArray }}
{{- $dra = or $dra (dig "dra" false .Values.settings) }}
{{- end }}
{{- /* Only false switches them off: `helm upgrade --reuse-values` from an older chart has no such value. */}}
{{- $wanted := and $dra (ne (toString .Values.deviceClasses) "false") }}
{{- $release := printf "%s/%s" .Release.Namespace .Release.Name }}
{{- range $type, $name := dict "chip" "npu.huawei.com" "vnpu" "vnpu.huawei.com" }}
{{- $expression := printf `device.driver == "npu.huawei.com" && device.attributes["npu.huawei.com"].type == "%s"` $type }}
{{- $present := dict }}
{{- if and (or $wanted $.Release.IsUpgrade) ($.Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass") }}
{{- $present = lookup "resource.k8s.io/v1" "DeviceClass" "" $name }}
{{- end }}
{{- $isOurs := eq (include "npu-agent.releaseOf" $present) $release }}
{{- /* Releases share a class. It belongs to the one that made it. */}}
{{- $isShared := and (not $isOurs) (eq (dig "spec" "selectors" list $present | toJson) (dict "cel" (dict "expression" $expression) | list | toJson)) }}
{{- /* An upgrade that turns dra off would delete a class that an older chart made without the annotation. */}}
{{- $unprotected := and $isOurs (not (hasKey (dig "metadata" "annotations" dict $present) "helm.sh/resource-policy")) }}
{{- if or (and $wanted (not $isShared)) $unprotected }}
---
{{- if eq $type "chip" }}
# A whole chip, or with a template in the claim's parameters, a vNPU that is made on it.
{{- else }}
# A vNPU that an administrator has made.
{{- end }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  annotations:
    {{- if eq $type "chip" }}
    # The vendor's DRA driver uses a class of this name too. Do not delete it while that runs.
    {{- else }}
    # Another release of this chart may use it too.
    {{- end }}
    helm.sh/resource-policy: keep
spec:
  selectors:
    - cel:
        expression: {{ $expression }}
{{- end }}
{{- end }}
