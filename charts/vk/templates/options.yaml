{{- /* The release's pods watch this, so a change of it replaces none of them. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vk.fullname" . }}-options
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vk.labels" . | nindent 4 }}
data:
  options.json: {{ omit .Values "env" "global" "podAnnotations" | toJson | quote }}
