{{- if include "npu-agent.hasAdmissionPolicy" . }}
{{- range include "npu-agent.pools" . | fromJsonArray }}
{{- $on := include "npu-agent.features" . | fromYaml }}
---
# RBAC is the same for every agent of a pool. This confines each by the node that its token names.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .clusterName }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [nodes, nodes/status, pods, configmaps, events]
      {{- if $on.dra }}
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
      {{- end }}
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .name }}'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: resource
      expression: request.resource.resource
  validations:
    - expression: variables.node != ''
      message: npu-agent's token names no node
      reason: Forbidden
    - expression: variables.resource != 'nodes' || request.name == variables.node
      message: npu-agent may change only its own node
      reason: Forbidden
    - expression: >-
        variables.resource != 'pods' ||
        oldObject.spec.?nodeName.orValue('') == variables.node && object.spec == oldObject.spec
      message: npu-agent may change only its own node's pods, and not their spec
      reason: Forbidden
    - expression: >-
        variables.resource != 'configmaps' || request.name == 'mindx-dl-deviceinfo-' + variables.node
        {{- if or $on.nodeInfo .Values.externalSettings }} ||
        request.namespace == 'mindx-dl' && request.name == 'mindx-dl-nodeinfo-' + variables.node
        {{- end }}
      message: npu-agent may change only its own node's ConfigMap
      reason: Forbidden
    - expression: >-
        variables.resource != 'events' || object.source.?host.orValue('') == variables.node &&
        (object.involvedObject.kind == 'Pod' ||
        object.involvedObject.kind == 'Node' && object.involvedObject.name == variables.node)
      message: npu-agent may change only its own node's Events
      reason: Forbidden
    {{- if $on.dra }}
    # None of these fields can be changed.
    - expression: >-
        variables.resource != 'resourceslices' ||
        [request.operation == 'DELETE' ? oldObject : object].all(slice,
        slice.spec.?nodeName.orValue('') == variables.node && slice.spec.driver == 'npu.huawei.com' &&
        slice.spec.pool.name == variables.node)
      message: npu-agent may change only its own node's ResourceSlices
      reason: Forbidden
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .clusterName }}
spec:
  policyName: {{ .clusterName }}
  validationActions: [Deny]
{{- end }}
{{- end }}
