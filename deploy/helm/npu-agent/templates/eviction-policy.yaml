{{- if include "npu-agent.hasAdmissionPolicy" . }}
{{- $shared := include "npu-agent.eviction" . | fromJson }}
{{- $namespace := .Release.Namespace }}
{{- $prefix := $shared.default.clusterName }}
{{- $node := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')" }}
{{- if $shared.eviction }}
{{- $isAgent := include "npu-agent.isOneOf" (list $namespace $shared.eviction) }}
---
# The next policy sees only Evictions with the label, so this one makes the label compulsory.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $prefix }}.eviction-form
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/eviction]
  matchConditions:
    - name: is-the-agent
      expression: {{ $isAgent }}
  validations:
    - expression: >-
        object.metadata.?labels[?'npu-agent.io/eviction'].hasValue() &&
        object.?deleteOptions.?preconditions.?uid.orValue('') != ''
      message: npu-agent must label its Eviction and give the pod's UID
      reason: Forbidden
    - expression: >-
        {{ $node }} != ''
      message: npu-agent's token names no node
      reason: Forbidden
    - expression: "!object.?deleteOptions.?gracePeriodSeconds.hasValue()"
      message: npu-agent may not change a pod's grace period
      reason: Forbidden
    {{- with $shared.dryRunOnly }}
    - expression: >-
        !({{ include "npu-agent.isOneOf" (list $namespace .) }}) ||
        request.?dryRun.orValue(false) || object.?deleteOptions.?dryRun.orValue([]) == ['All']
      message: npu-agent may make only dry runs while evict-pods is dry-run
      reason: Forbidden
    {{- end }}
---
{{ include "npu-agent.policyBinding" (printf "%s.eviction-form" $prefix) }}
---
# An Eviction does not say where its pod runs, so this runs once for each pod in the namespace, with
# that pod as its parameter. The objectSelector spares all other users' evictions that cost.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $prefix }}.eviction
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: npu-agent.io/eviction, operator: Exists}]
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/eviction]
  matchConditions:
    - name: is-the-agent-and-the-pod
      expression: >-
        params.metadata.name == request.name &&
        {{ $isAgent }}
  validations:
    # First, so that a successor on another node is reported as a successor.
    - expression: params.metadata.uid == object.?deleteOptions.?preconditions.?uid.orValue('')
      message: the pod has another UID
      reason: Forbidden
    - expression: >-
        has(params.spec.nodeName) && params.spec.nodeName ==
        {{ $node }}
      message: npu-agent may evict only its own node's pods
      reason: Forbidden
---
{{ include "npu-agent.policyBinding" (printf "%s.eviction" $prefix) }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
{{- end }}
{{- with $shared.podStatus }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $prefix }}.pod-status
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods/status]
  matchConditions:
    - name: is-the-agent
      expression: {{ include "npu-agent.isOneOf" (list $namespace .) }}
  variables:
    - name: node
      expression: {{ $node }}
    - name: new
      expression: dyn(object.status)
    - name: old
      expression: dyn(oldObject.status)
    - name: newConditions
      expression: variables.new.?conditions.orValue([]).filter(c, c.type != 'npu-agent.io/chips-healthy')
    - name: oldConditions
      expression: variables.old.?conditions.orValue([]).filter(c, c.type != 'npu-agent.io/chips-healthy')
  validations:
    - expression: variables.node != '' && oldObject.spec.?nodeName.orValue('') == variables.node
      message: npu-agent may change the status only of its own node's pods
      reason: Forbidden
    # A patch of the status can change these parts of the metadata too.
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        variables.new.all(key, key == 'conditions' || key in variables.old) &&
        variables.old.all(key, key == 'conditions' || key in variables.new && variables.new[key] == variables.old[key]) &&
        size(variables.newConditions) == size(variables.oldConditions) &&
        variables.oldConditions.all(c, c in variables.newConditions)
      message: npu-agent may change only the condition npu-agent.io/chips-healthy of a pod's status
      reason: Forbidden
---
{{ include "npu-agent.policyBinding" (printf "%s.pod-status" $prefix) }}
{{- end }}
{{- with $shared.slots }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $prefix }}.slots
spec:
  failurePolicy: Fail
  matchConstraints:
    # By label, so that it also covers slots that are added by hand. The old object's label counts too.
    objectSelector:
      matchLabels: {app.kubernetes.io/name: {{ include "npu-agent.slotSet" $shared.default }}}
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [leases]
  matchConditions:
    - name: is-the-agent
      expression: {{ include "npu-agent.isOneOf" (list $namespace .) }}
  variables:
    - name: node
      expression: {{ $node }}
    - name: old
      expression: oldObject.spec.?holderIdentity.orValue('')
    - name: new
      expression: object.spec.?holderIdentity.orValue('')
    # CEL has no clock, but the server puts its time in managedFields before admission.
    - name: stamps
      expression: >-
        dyn(object.metadata).?managedFields.orValue([]).filter(entry,
        entry.?fieldsV1[?'f:spec'][?'f:renewTime'].hasValue())
  validations:
    - expression: >-
        variables.node != '' &&
        (variables.new == variables.node || variables.new == '' && variables.old == variables.node)
      message: npu-agent may hold or release a slot only as its own node
      reason: Forbidden
    - expression: >-
        object.spec.?leaseDurationSeconds == oldObject.spec.?leaseDurationSeconds &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        dyn(object.metadata).?ownerReferences == dyn(oldObject.metadata).?ownerReferences
      message: npu-agent may not change a slot's duration, labels, finalizers or owner
      reason: Forbidden
    - expression: >-
        variables.old in ['', variables.node] || !has(oldObject.spec.renewTime) ||
        timestamp(object.spec.renewTime) >= timestamp(oldObject.spec.renewTime) +
        duration(string(oldObject.spec.?leaseDurationSeconds.orValue(360)) + 's')
      message: another node holds this slot
      reason: Forbidden
    - expression: >-
        variables.new == '' || size(variables.stamps) > 0 &&
        variables.stamps.all(entry, timestamp(object.spec.renewTime) <= timestamp(entry.time) + duration('30s'))
      message: a slot's renewTime may not be ahead of the API server's clock
      reason: Forbidden
---
{{ include "npu-agent.policyBinding" (printf "%s.slots" $prefix) }}
{{- end }}
{{- end }}
