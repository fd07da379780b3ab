{{- /* The end of a cluster-wide name in the provider, where two consumers may use the same name. */}}
{{- define "vk.gateway.for" -}}
{{- if eq .Values.side "provider" }}:for:{{ include "vk.consumerId" . }}{{ end }}
{{- end }}

{{- define "vk.gateway.role" -}}
vk:{{ include "vk.name" . }}:gateway{{ include "vk.gateway.for" . }}
{{- end }}

{{- /* The ClusterRole that vk or the agent binds in each offloaded or mapped namespace. */}}
{{- define "vk.gateway.namespaceRole" -}}
vk:{{ include "vk.name" . }}:{{ ternary "mapped" "offloaded" (eq .Values.side "provider") }}:gateway{{ include "vk.gateway.for" . }}
{{- end }}

{{- define "vk.rules.gateway.slices" }}
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch, create, patch, delete]
# These bindings own what the gateway writes, which therefore goes when they do.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  resourceNames: [{{ include "vk.gateway.role" . | quote }}, {{ include "vk.gateway.namespaceRole" . | quote }}]
  verbs: [get]
{{- end }}

{{- define "vk.rules.gateway.events" }}
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
{{- end }}

{{- define "vk.rules.gateway.home" }}
{{- $name := include "vk.name" . }}
{{- include "vk.rules.gateway.slices" . }}
{{- include "vk.rules.gateway.events" . }}
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [pods, configmaps]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [vk-{{ $name }}-gateway, vk-{{ $name }}-directory, vk-{{ $name }}-ranges]
  verbs: [create, patch, delete]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [vk-{{ $name }}-link]
  verbs: [list, watch]
{{- if eq .Values.side "provider" }}
# To take a replica whose node has died out of pods' nameserver. See vk/gateway/readiness.py.
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
{{- end }}
{{- end }}

{{- define "vk.rules.gateway.consumer" }}
- apiGroups: [""]
  resources: [services, pods, nodes, namespaces]
  verbs: [list, watch]
- apiGroups: [node.k8s.io]
  resources: [runtimeclasses]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list, watch]
{{- include "vk.rules.gateway.events" . }}
{{- end }}

{{- define "vk.rules.gateway.namespace" }}
{{- include "vk.rules.gateway.slices" . }}
# The gateway deletes the binding of an earlier chart, once that owns none of its slices.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  resourceNames: [{{ include "vk.gateway.role" . | quote }}]
  verbs: [delete]
{{- if eq .Values.side "provider" }}
{{- include "vk.rules.gateway.events" . }}
- apiGroups: [""]
  resources: [services, pods]
  verbs: [list, watch]
{{- end }}
{{- end }}

{{- define "vk.rules.gateway.dns" }}
- apiGroups: [""]
  resources: [services]
  resourceNames: [vk-{{ include "vk.name" . }}-gateway]
  verbs: [get]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [vk-{{ include "vk.name" . }}-directory]
  verbs: [get]
{{- end }}

{{- define "vk.rules.gateway.link" }}
- apiGroups: [""]
  resources: [services/proxy]
  resourceNames: ["vk-{{ include "vk.name" . }}-gateway:link"]
  verbs: [get]
{{- end }}

{{- /* What vk needs in each cluster to keep the link's Secret. See vk/gateway/keys.py. */}}
{{- define "vk.rules.gateway.keys" }}
{{- $link := printf "%s-link" (include "vk.fullname" .) }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $link }}]
  verbs: [get, create, patch{{ if eq .Values.side "consumer" }}, list, watch{{ end }}]
{{- if include "vk.gateway.isDialledThroughApi" . }}
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [{{ $link }}]
  verbs: [create]
# An earlier chart's token, which never expires. vk deletes it once it has one that does.
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $link }}-token]
  verbs: [get, delete]
{{- end }}
{{- end }}

{{- define "vk.gateway.isDialledThroughApi" -}}
{{- if not (or (include "vk.dials" .) .Values.linkAddress) }}yes{{ end }}
{{- end }}

{{- if .Values.network }}
{{- $name := include "vk.name" . }}
{{- $fullname := include "vk.fullname" . }}
{{- $home := .Release.Namespace }}
{{- $link := printf "%s-link" $fullname }}
{{- $labels := include "vk.labels" . | fromYaml }}
{{- $grant := dict "root" . "name" (include "vk.gateway.role" .) "account" (printf "%s-gateway" $fullname) }}
{{- $toVk := dict "root" . "namespace" $home "account" $fullname }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- dict "name" $grant.account "namespace" $home "labels" $labels | toYaml | nindent 2 }}
automountServiceAccountToken: false
{{- include "vk.grant" (merge (dict "rules" "vk.rules.gateway.home" "namespace" $home) $grant) }}
{{- if eq .Values.side "consumer" }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.gateway.consumer") $grant) }}
{{- else }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:dns" $name) "rules" "vk.rules.gateway.dns") $toVk) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- dict "name" (include "vk.gateway.namespaceRole" .) "labels" $labels | toYaml | nindent 2 }}
rules: {{- include "vk.rules.gateway.namespace" . | trim | nindent 2 }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:link-keys" $name) "rules" "vk.rules.gateway.keys") $toVk) }}
{{- if include "vk.gateway.isDialledThroughApi" . }}
---
# The other cluster's gateway dials through this cluster's API server as this account.
apiVersion: v1
kind: ServiceAccount
metadata: {{- dict "name" $link "namespace" $home "labels" $labels | toYaml | nindent 2 }}
automountServiceAccountToken: false
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:link" $name) "namespace" $home "account" $link "rules" "vk.rules.gateway.link") }}
{{- end }}
{{- $policy := dict "name" (printf "%s.%s" $home $link) "labels" $labels }}
---
# Without this, vk could create the link's Secret as a token of any account in this namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $policy | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote $home }}}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets, serviceaccounts/token]
        resourceNames: [{{ $link }}]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: vk
      expression: request.userInfo.username == 'system:serviceaccount:{{ $home }}:{{ $fullname }}'
  validations:
    - {{ include "vk.noHelmRevision" . }}
    - message: the link's Secret must be of type Opaque, with no finalizer
      expression: >-
        request.kind.kind != 'Secret' || (dyn(object).type == 'Opaque' &&
        object.metadata.?finalizers.orValue([]).all(each,
        oldObject != null && each in oldObject.metadata.?finalizers.orValue([])))
    - message: a token for the link must be bound to the link's Secret, and expire within 30 days
      expression: >-
        request.kind.kind == 'Secret' || (dyn(object).spec.expirationSeconds <= 2592000 &&
        dyn(object).spec.?boundObjectRef.?kind.orValue('') == 'Secret' &&
        dyn(object).spec.boundObjectRef.name == '{{ $link }}')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $policy | nindent 2 }}
spec:
  policyName: {{ $policy.name }}
  validationActions: [Deny]
{{- end }}
