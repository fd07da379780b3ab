{{- define "vk.rules.keys" }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "vk.fullname" . }}-keys]
  verbs: [get, patch]
{{- if and .Values.network (eq .Values.side "consumer") }}
- apiGroups: [""]
  resources: [services]
  resourceNames: [{{ include "vk.fullname" . }}]
  verbs: [get]
{{- end }}
{{- end }}

{{- $fullname := include "vk.fullname" . }}
{{- if or (include "vk.runsHere" .) (eq .Values.side "provider") }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "vk.metadata" . | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
{{- if include "vk.runsHere" . }}
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:keys" (include "vk.name" .)) "namespace" .Release.Namespace "account" $fullname "rules" "vk.rules.keys") }}
{{- end }}
