{{- define "vk.rules.keys" }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "vk.fullname" . }}-keys]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [services]
  resourceNames: [{{ include "vk.fullname" . }}]
  verbs: [get, list, watch]
{{- end }}

{{- define "vk.rules.options" }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames:
    - {{ include "vk.fullname" . }}-options
    {{- if .Values.dynamicNamespaces }}
    - {{ include "vk.fullname" . }}-counterparts
    {{- end }}
    {{- if .Values.podIps }}
    - {{ include "vk.fullname" . }}-ranges
    {{- end }}
  verbs: [get, list, watch]
{{- end }}

{{- $name := include "vk.name" . }}
{{- $fullname := include "vk.fullname" . }}
{{- /* In the consumer vk's pods run as this account. In the provider, vk holds a token of it. */}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "vk.metadata" . | nindent 2 }}
automountServiceAccountToken: false
{{- $readers := list (printf "%s-agent" $fullname) }}
{{- if eq .Values.side "consumer" }}
{{- $readers = list $fullname }}
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:keys" $name) "namespace" .Release.Namespace "account" $fullname "rules" "vk.rules.keys") }}
{{- end }}
{{- if .Values.network }}
{{- $readers = append $readers (printf "%s-gateway" $fullname) }}
{{- end }}
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:options" $name) "namespace" .Release.Namespace "accounts" $readers "rules" "vk.rules.options") }}
{{- if eq .Values.side "consumer" }}
{{- $policy := dict "name" (printf "%s-secrets" $fullname) "labels" (include "vk.labels" . | fromYaml) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $policy | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: vk
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $fullname }}'
  validations:
    # Kubernetes would fill a Secret of another type with a token of any account here, even a hook's.
    - message: vk may create only Secrets of the type Opaque
      expression: oldObject != null || object.?type.orValue('Opaque') == 'Opaque'
    - {{ include "vk.noHelmRevision" . }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $policy | nindent 2 }}
spec:
  policyName: {{ $policy.name }}
  validationActions: [Deny]
{{- end }}
