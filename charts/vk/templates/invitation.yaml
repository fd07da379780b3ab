{{- /* What `vk invite` adds to the provider's release. vk/install/guest_accounts.py explains the accounts. */}}
{{- define "vk.rules.terms" }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "vk.fullname" . }}-invitation]
  verbs: [get]
{{- end }}

{{- define "vk.rules.guest" }}
{{- $fullname := include "vk.fullname" . }}
{{- include "vk.rules.terms" . }}
# A guest that unpeers gives up its account, and with it its token.
- apiGroups: [""]
  resources: [serviceaccounts]
  resourceNames: [{{ $fullname }}]
  verbs: [delete]
{{- if .Values.network }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-link]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-link-token]
  verbs: [get]
{{- end }}
{{- end }}

{{- if include "vk.invited" . }}
{{- $name := include "vk.name" . }}
{{- $fullname := include "vk.fullname" . }}
{{- $home := .Release.Namespace }}
{{- $labels := include "vk.labels" . | fromYaml }}
{{- $namespaces := include "vk.namespaces" . | fromJson }}
{{- $own := dict "name" (printf "%s-invitation" $fullname) "namespace" $home "labels" $labels }}
apiVersion: v1
kind: ConfigMap
metadata: {{- toYaml $own | nindent 2 }}
data:
  provider: {{ quote .Values.invitation.providerId }}
  terms: {{ dict "namespaces" $namespaces "network" .Values.network "volumes" .Values.volumes | toJson | quote }}
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:guest" $name) "namespace" $home "account" $fullname "rules" "vk.rules.guest") }}
---
# Its account and binding are not Helm's, as each file has its own and no upgrade may bring one back.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $own | nindent 2 }}
rules:
  {{- include "vk.rules.terms" . | trim | nindent 2 }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $fullname }}-token]
    verbs: [get, create, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: [{{ $own.name }}]
    verbs: [delete]
{{- if .Values.network }}
---
# The guest fills in the link's keys.
apiVersion: v1
kind: Secret
metadata: {{- dict "name" (printf "%s-link" $fullname) "namespace" $home "labels" $labels | toYaml | nindent 2 }}
{{- end }}
{{- end }}
