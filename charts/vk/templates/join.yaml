{{- /* The accounts, rights and policy of the join. vk/peering/join.py has the protocol. */}}
{{- define "vk.rules.join.consumer" }}
{{- $fullname := include "vk.fullname" . }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-join]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-provider]
  verbs: [list, watch, create, patch]
{{- end }}

{{- define "vk.rules.join.request" }}
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [{{ include "vk.fullname" . }}]
  verbs: [create]
{{- end }}

{{- /* Neither this account nor vk's may have any other verb on vk-NAME-accepted, as even a failed
update or deletion tells its UID. */}}
{{- define "vk.rules.join.accept" }}
{{- include "vk.rules.terms" . }}
{{- include "vk.rules.join.request" . }}
# The policy names the two that it may create.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "vk.fullname" . }}-join]
  verbs: [delete]
{{- end }}

{{- define "vk.rules.join.renew" }}
{{- $fullname := include "vk.fullname" . }}
{{- include "vk.rules.join.request" . }}
# vk swaps a lasting token for one that expires.
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-token]
  verbs: [get, delete]
# A consumer that unpeers gives up its account, and with it every token.
- apiGroups: [""]
  resources: [serviceaccounts]
  resourceNames: [{{ $fullname }}]
  verbs: [delete]
{{- end }}

{{- define "vk.rules.join.agent" }}
{{- $fullname := include "vk.fullname" . }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-join, {{ $fullname }}-accepted]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-retry, {{ $fullname }}-token]
  verbs: [get, list, watch, patch, delete]
- apiGroups: [""]
  resources: [serviceaccounts]
  resourceNames: [{{ $fullname }}, {{ $fullname }}-join]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [{{ $fullname }}-join]
  verbs: [create]
{{- end }}

{{- define "vk.rules.join.cluster" }}
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
{{- end }}

{{- $name := include "vk.name" . }}
{{- $fullname := include "vk.fullname" . }}
{{- $home := .Release.Namespace }}
{{- $grant := dict "root" . "namespace" $home }}
{{- if eq .Values.side "consumer" }}
{{- if include "vk.dials" . }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:credential" $name) "account" $fullname "rules" "vk.rules.join.consumer") $grant) }}
{{- end }}
{{- else if not (include "vk.dials" .) }}
{{- $labels := include "vk.labels" . | fromYaml }}
{{- $agent := printf "%s-agent" $fullname }}
{{- $joiner := printf "%s-join" $fullname }}
{{- $policy := printf "%s.%s.join" $home $name }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- dict "name" $joiner "namespace" $home "labels" $labels | toYaml | nindent 2 }}
automountServiceAccountToken: false
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:join" $name) "account" $joiner "rules" "vk.rules.join.accept") $grant) }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:credential" $name) "account" $fullname "rules" "vk.rules.join.renew") $grant) }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:agent:join" $name) "account" $agent "rules" "vk.rules.join.agent") $grant) }}
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:agent:join:for:%s" $name (include "vk.consumerId" .)) "account" $agent "rules" "vk.rules.join.cluster") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- dict "name" $policy "labels" $labels | toYaml | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [serviceaccounts/token]
        resourceNames: [{{ $fullname }}]
        operations: [CREATE]
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE]}
  matchConditions:
    - name: join
      expression: >-
        request.userInfo.username in
        {{ list $fullname $joiner $agent | toJson }}.map(each, 'system:serviceaccount:{{ $home }}:' + each)
  variables:
    - {name: isToken, expression: "request.kind.kind == 'TokenRequest'"}
  validations:
    - message: a token of {{ $fullname }} must be bound to the Secret {{ $fullname }}-accepted by its UID
      reason: Forbidden
      expression: >-
        !variables.isToken ||
        (object.spec.?boundObjectRef.orValue(null) != null &&
        object.spec.boundObjectRef.?kind.orValue('') == 'Secret' &&
        object.spec.boundObjectRef.?name.orValue('') == '{{ $fullname }}-accepted' &&
        object.spec.boundObjectRef.?uid.orValue('') != '')
    - message: a token of {{ $fullname }} may last 30 days at most
      reason: Forbidden
      expression: "!variables.isToken || object.spec.expirationSeconds <= 30 * 24 * 3600"
    # Kubernetes would put a lasting token of any account in a Secret of another type.
    - message: vk's accounts may create only Secrets of the type Opaque here
      reason: Forbidden
      expression: "variables.isToken || object.?type.orValue('Opaque') == 'Opaque'"
    - message: a join token may only record who accepts it, in the Secret {{ $fullname }}-accepted
      reason: Forbidden
      expression: >-
        variables.isToken || !request.userInfo.username.endsWith(':{{ $joiner }}') ||
        (object.metadata.name in ['{{ $fullname }}-accepted', '{{ $fullname }}-retry'] &&
        !has(object.data) && !has(object.metadata.labels) &&
        !has(object.metadata.finalizers) && !has(object.metadata.ownerReferences) &&
        object.metadata.?annotations.orValue({}).all(key, key in ['vk/accepted-by', 'vk/accepted-as'] &&
        object.metadata.annotations[key].matches('^[-a-z0-9]{1,63}$')))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- dict "name" $policy "labels" $labels | toYaml | nindent 2 }}
spec:
  policyName: {{ $policy }}
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote $home }}}
{{- end }}
