{{- /* The release's pods watch this, so a change of it replaces none of them. */}}
{{- if eq (.Values.runOn | default "") "provider" }}
{{- fail "runOn is gone, as vk always runs in the consumer. For a provider that the consumer cannot reach, take runOn out and set dialFrom: provider." }}
{{- end }}
{{- $options := omit .Values "env" "global" "podAnnotations" "proxy" "webhook" "runOn" }}
{{- if eq .Values.side "provider" }}
{{- $_ := set $options "consumerId" (include "vk.consumerId" .) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vk.fullname" . }}-options
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vk.labels" . | nindent 4 }}
data:
  options.json: {{ toJson $options | quote }}
