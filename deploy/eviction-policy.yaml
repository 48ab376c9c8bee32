# Generated from helm/npu-agent by `UPDATE_DOCS=1 cargo test --test cluster generated`.
---
# The next policy sees only Evictions with the label, so this one makes the label compulsory.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: npu-agent.eviction-form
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
      expression: request.userInfo.username in ['system:serviceaccount:kube-system:npu-agent']
  validations:
    - expression: >-
        object.metadata.?labels[?'npu-agent.io/eviction'].hasValue() &&
        object.?deleteOptions.?preconditions.?uid.orValue('') != ''
      message: npu-agent must label its Eviction and give the pod's UID
      reason: Forbidden
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('') != ''
      message: npu-agent's token names no node
      reason: Forbidden
    - expression: "!object.?deleteOptions.?gracePeriodSeconds.hasValue()"
      message: npu-agent may not change a pod's grace period
      reason: Forbidden
---
# An Eviction does not say where its pod runs, so this runs once for each pod in the namespace, with
# that pod as its parameter. The objectSelector spares all other users' evictions that cost.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: npu-agent.eviction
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
        request.userInfo.username in ['system:serviceaccount:kube-system:npu-agent']
  validations:
    # First, so that a successor on another node is reported as a successor.
    - expression: params.metadata.uid == object.?deleteOptions.?preconditions.?uid.orValue('')
      message: the pod has another UID
      reason: Forbidden
    - expression: >-
        has(params.spec.nodeName) && params.spec.nodeName ==
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
      message: npu-agent may evict only its own node's pods
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: npu-agent.pod-status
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
      expression: request.userInfo.username in ['system:serviceaccount:kube-system:npu-agent']
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: npu-agent.slots
spec:
  failurePolicy: Fail
  matchConstraints:
    # By label, so that it also covers slots that are added by hand. The old object's label counts too.
    objectSelector:
      matchLabels: {app.kubernetes.io/name: npu-agent-eviction}
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [leases]
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username in ['system:serviceaccount:kube-system:npu-agent']
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: npu-agent.eviction-form
spec:
  policyName: npu-agent.eviction-form
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: npu-agent.eviction
spec:
  policyName: npu-agent.eviction
  validationActions: [Deny]
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: npu-agent.pod-status
spec:
  policyName: npu-agent.pod-status
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: npu-agent.slots
spec:
  policyName: npu-agent.slots
  validationActions: [Deny]
