{{- /* What the provider allows, for the consumer's commands to read. */}}
{{- define "vk.rules.terms" }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "vk.fullname" . }}-invitation]
  verbs: [get]
{{- end }}

{{- if eq .Values.side "provider" }}
{{- $fullname := include "vk.fullname" . }}
{{- $namespaces := include "vk.namespaces" . | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $fullname }}-invitation
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vk.labels" . | nindent 4 }}
data:
  provider: {{ quote .Values.invitation.providerId }}
  {{- $offered := dict "namespaces" $namespaces "network" .Values.network "volumes" .Values.volumes "dynamic_namespaces" (int .Values.dynamicNamespaces) }}
  {{- if and (include "vk.invited" .) .Values.volumes }}
  {{- $_ := set $offered "storage_classes" (include "vk.guest.storageClasses" . | fromJsonArray) }}
  {{- end }}
  {{- if .Values.podIps }}{{ $_ := set $offered "pod_ips" true }}{{ end }}
  terms: {{ toJson $offered | quote }}
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:guest" (include "vk.name" .)) "namespace" .Release.Namespace "account" $fullname "rules" "vk.rules.terms") }}
{{- end }}
