{{- /* The right to keep pods bound through an outage. vk/pods/autonomy.py says how it is used, and
a test holds these objects equal to vk/daemon/grants.py and vk/install/policies.py. */}}
{{- define "vk.rules.autonomy" }}
- apiGroups: [""]
  resources: [pods]
  verbs: [patch]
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
{{- /* A namespace that does not exist can hold no Role. `helm template` sees no cluster, and assumes all. */}}
{{- $live := lookup "v1" "Namespace" "" "kube-system" }}
{{- range $namespace, $_ := include "vk.namespaces" . | fromJson }}
{{- if or (not $live) (eq "Active" (lookup "v1" "Namespace" "" $namespace | dig "status" "phase" "")) }}
{{- include "vk.grant" (dict "root" $ "name" (printf "vk:%s:autonomy" $name) "namespace" $namespace "user" $user "rules" "vk.rules.autonomy") }}
{{- end }}
{{- end }}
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
  matchConditions:
    - name: node
      expression: request.userInfo.username == '{{ $user }}'
  variables:
    - {name: now, expression: dyn(object)}
    - {name: before, expression: dyn(oldObject)}
  validations:
    - message: vk may change only pods on the node {{ $name }}
      expression: has(oldObject.spec.nodeName) && oldObject.spec.nodeName == '{{ $name }}'
    - message: vk may change only the tolerations in a pod's spec
      expression: >-
        {{ include "vk.changesOnly" (list "spec" "['tolerations']") }}
    - message: vk may not change a pod's metadata
      expression: >-
        {{ include "vk.changesOnly" (list "metadata" "['generation', 'managedFields']") }}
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
