{{- define "vk.gateway.role" -}}
vk:{{ include "vk.name" . }}:gateway{{ if eq .Values.side "provider" }}:for:{{ .Values.consumerId }}{{ end }}
{{- end }}

{{- define "vk.rules.gateway.slices" }}
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch, create, patch, delete]
# This binding owns what the gateway writes, which therefore goes when the binding does.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  resourceNames: [{{ include "vk.gateway.role" . | quote }}]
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
  resourceNames: [vk-{{ $name }}-gateway, vk-{{ $name }}-directory]
  verbs: [create, patch, delete]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [vk-{{ $name }}-link]
  verbs: [list, watch]
{{- end }}

{{- define "vk.rules.gateway.consumer" }}
- apiGroups: [""]
  resources: [services, pods, nodes]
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

{{- define "vk.rules.gateway.mapped" }}
{{- include "vk.rules.gateway.slices" . }}
{{- include "vk.rules.gateway.events" . }}
- apiGroups: [""]
  resources: [services, pods]
  verbs: [list, watch]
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

{{- if .Values.network }}
{{- $name := include "vk.name" . }}
{{- $home := .Release.Namespace }}
{{- $labels := include "vk.labels" . | fromYaml }}
{{- $grant := dict "root" . "name" (include "vk.gateway.role" .) "account" (printf "vk-%s-gateway" $name) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- dict "name" $grant.account "namespace" $home "labels" $labels | toYaml | nindent 2 }}
automountServiceAccountToken: false
{{- include "vk.grant" (merge (dict "rules" "vk.rules.gateway.home" "namespace" $home) $grant) }}
{{- if eq .Values.side "consumer" }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.gateway.consumer") $grant) }}
{{- range $local, $_ := include "vk.namespaces" . | fromJson }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.gateway.slices" "namespace" $local) $grant) }}
{{- end }}
{{- else }}
{{- range include "vk.namespaces" . | fromJson }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.gateway.mapped" "namespace" .) $grant) }}
{{- end }}
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:dns" $name) "namespace" $home "account" (include "vk.fullname" .) "rules" "vk.rules.gateway.dns") }}
{{- end }}
{{- if not (or (include "vk.runsHere" .) .Values.linkAddress) }}
{{- $account := printf "vk-%s-link" $name }}
---
# The other cluster's gateway dials through this cluster's API server as this account.
apiVersion: v1
kind: ServiceAccount
metadata: {{- dict "name" $account "namespace" $home "labels" $labels | toYaml | nindent 2 }}
automountServiceAccountToken: false
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:link" $name) "namespace" $home "account" $account "rules" "vk.rules.gateway.link") }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $account }}-token
  namespace: {{ quote $home }}
  labels: {{- toYaml $labels | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ $account }}
{{- end }}
{{- end }}
