{{- define "hook.labels" -}}
app.kubernetes.io/name: vk-liqo
app.kubernetes.io/instance: {{ .Release.Name | quote }}
vk/hook: liqo
{{- end -}}
