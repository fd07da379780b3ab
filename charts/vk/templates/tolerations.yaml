{{- /* The right to keep pods bound through an outage. vk/pods/autonomy.py says how it is used, and
a test holds these objects equal to vk/grants.py and vk/install/policies.py. */}}
{{- define "vk.rules.autonomy" }}
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  verbs: [create]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: ["vk:{{ include "vk.name" . }}:tolerations"]
  verbs: [get, bind]
{{- end }}

{{- /* CEL: whether a part of the pod is unchanged but for some fields. Takes the part and those. */}}
{{- define "vk.changesOnly" }}
{{- $new := printf "variables.now.%s" (first .) }}
{{- $old := printf "variables.before.%s" (first .) -}}
[{{ $new }}, {{ $old }}].all(each, each.all(field, field in {{ last . }} || (field in {{ $new }} && field in {{ $old }} && {{ $new }}[field] == {{ $old }}[field])))
{{- end }}

{{- if eq .Values.side "consumer" }}
{{- $name := include "vk.name" . }}
{{- $user := printf "vk:autonomy:%s" $name }}
{{- $role := printf "vk:%s:tolerations" $name }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $role }}
  labels: {{- include "vk.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:autonomy" $name) "user" $user "rules" "vk.rules.autonomy") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vk-{{ $name }}-tolerations
  labels: {{- include "vk.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: [v1]
        resources: [rolebindings]
        operations: [CREATE]
  matchConditions:
    - name: node
      expression: request.userInfo.username == '{{ $user }}'
  variables:
    - {name: now, expression: dyn(object)}
    - {name: before, expression: dyn(oldObject)}
    - {name: pod, expression: request.resource.resource == 'pods'}
  validations:
    - message: vk may write only in offloaded namespaces
      expression: >-
        request.namespace in {{ include "vk.namespaces" . | fromJson | keys | sortAlpha | toJson }}
    - message: vk may change only pods on the node {{ $name }}
      expression: >-
        !variables.pod || (has(variables.before.spec.nodeName) &&
        variables.before.spec.nodeName == '{{ $name }}')
    - message: vk may change only the tolerations in a pod's spec
      expression: >-
        !variables.pod || {{ include "vk.changesOnly" (list "spec" "['tolerations']") }}
    - message: vk may not change a pod's metadata
      expression: >-
        !variables.pod || {{ include "vk.changesOnly" (list "metadata" "['generation', 'managedFields']") }}
    - message: vk may bind only {{ $role }}, under that name and to {{ $user }}
      expression: >-
        variables.pod || (variables.now.metadata.name == '{{ $role }}' &&
        variables.now.roleRef.kind == 'ClusterRole' && variables.now.roleRef.name == '{{ $role }}' &&
        variables.now.subjects.all(each, each.kind == 'User' && each.name == '{{ $user }}'))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vk-{{ $name }}-tolerations
  labels: {{- include "vk.labels" . | nindent 4 }}
spec:
  policyName: vk-{{ $name }}-tolerations
  validationActions: [Deny]
{{- end }}
