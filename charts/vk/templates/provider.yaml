{{- define "vk.rules.workloads" }}
- apiGroups: [""]
  resources: [pods, configmaps, secrets, services]
  verbs: [get, list, watch, create, update, patch, delete]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [get, list, watch, create, update, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, update, patch, delete]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
- apiGroups: [""]
  resources: [pods/ephemeralcontainers, pods/resize]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods/log]
  verbs: [get]
- apiGroups: [""]
  resources: [pods/exec, pods/attach, pods/portforward]
  verbs: [get, create]
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch]
- apiGroups: [metrics.k8s.io]
  resources: [pods]
  verbs: [get, list]
{{- if .Values.invitation.enabled }}
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [list, watch]
{{- end }}
{{- if .Values.volumes }}
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
{{- end }}

{{- define "vk.rules.capacity" }}
- apiGroups: [""]
  resources: {{ ternary "[nodes]" "[nodes, pods, resourcequotas]" .Values.invitation.enabled }}
  verbs: [list, watch]
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
{{- end }}

{{- if eq .Values.side "provider" }}
{{- $fullname := include "vk.fullname" . }}
{{- /* Two consumers may both call this provider by the same name. */}}
{{- $role := printf "vk:%s:for:%s" (include "vk.name" .) .Values.consumerId }}
{{- include "vk.grant" (dict "root" . "name" $role "account" $fullname "rules" "vk.rules.capacity") }}
{{- range include "vk.namespaces" . | fromJson }}
{{- include "vk.grant" (dict "root" $ "name" $role "namespace" . "account" $fullname "rules" "vk.rules.workloads") }}
{{- end }}
{{- if and (eq .Values.runOn "consumer") (not .Values.invitation.enabled) }}
---
# The provider fills in the token. Deleting the ServiceAccount revokes it for good.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $fullname }}-token
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vk.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ $fullname }}
{{- end }}
{{- end }}
