{{- /* With dialFrom: provider, the agent dials vk. vk/link/pairing.py describes the join. */}}
{{- define "vk.rules.apiLink.dial" }}
- apiGroups: [""]
  resources: [services/proxy]
  resourceNames: ["{{ include "vk.fullname" . }}:link"]
  verbs: [get]
{{- end }}

{{- define "vk.rules.apiLink.node" }}
{{- $fullname := include "vk.fullname" . }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-join, {{ $fullname }}-offer]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-accepted]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [{{ $fullname }}-dial]
  verbs: [create]
# To find its other replicas.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
{{- end }}

{{- define "vk.rules.apiLink.agent" }}
{{- $fullname := include "vk.fullname" . }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-join]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-accepted]
  verbs: [list, watch, create, patch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-offer]
  verbs: [get, create, patch, delete]
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [{{ $fullname }}]
  verbs: [create]
{{- end }}

{{- if eq (.Values.dialFrom | default "consumer") "provider" }}
{{- $name := include "vk.name" . }}
{{- $fullname := include "vk.fullname" . }}
{{- $labels := include "vk.labels" . | fromYaml }}
{{- $grant := dict "root" . "name" (printf "vk:%s:api-link" $name) "namespace" .Release.Namespace }}
{{- if eq .Values.side "provider" }}
{{- include "vk.grant" (merge (dict "account" (printf "%s-agent" $fullname) "rules" "vk.rules.apiLink.agent") $grant) }}
{{- else }}
{{- $_ := required "server is needed with dialFrom: provider. Give the consumer's API address as the provider's pods reach it." .Values.server }}
{{- $account := printf "%s-dial" $fullname }}
# The provider's agent dials as this account.
apiVersion: v1
kind: ServiceAccount
metadata: {{- dict "name" $account "namespace" .Release.Namespace "labels" $labels | toYaml | nindent 2 }}
automountServiceAccountToken: false
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:dial" $name) "account" $account "rules" "vk.rules.apiLink.dial") $grant) }}
{{- include "vk.grant" (merge (dict "account" $fullname "rules" "vk.rules.apiLink.node") $grant) }}
{{- if .Values.networkPolicy.enabled }}
---
# A replica with no link asks whether another has one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- dict "name" (printf "%s-replicas" $fullname) "namespace" .Release.Namespace "labels" $labels | toYaml | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "vk.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: metrics}]
      from:
        - podSelector:
            matchLabels: {{- include "vk.selector" . | nindent 14 }}
{{- end }}
{{- end }}
{{- $isAgent := eq .Values.side "provider" }}
{{- $policy := dict "name" (printf "%s.%s.api-link" .Release.Namespace $name) "labels" $labels }}
---
# RBAC cannot limit the life of a token that the account requests.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $policy | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [serviceaccounts/token]
        resourceNames: [{{ $fullname }}{{ if not $isAgent }}-dial{{ end }}]
        operations: [CREATE]
  matchConditions:
    - name: account
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $fullname }}{{ if $isAgent }}-agent{{ end }}'
  validations:
    {{- if $isAgent }}
    - message: a token of {{ $fullname }} may last ten minutes at most
      reason: Forbidden
      expression: object.spec.expirationSeconds <= 600
    {{- else }}
    - message: a token for the agent must be bound to the Secret of its keys, and expire within 30 days
      reason: Forbidden
      expression: >-
        object.spec.expirationSeconds <= 30 * 24 * 3600 &&
        object.spec.?boundObjectRef.?kind.orValue('') == 'Secret' &&
        object.spec.boundObjectRef.name in ['{{ $fullname }}-offer', '{{ $fullname }}-accepted']
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $policy | nindent 2 }}
spec:
  policyName: {{ $policy.name }}
  validationActions: [Deny]
{{- end }}
