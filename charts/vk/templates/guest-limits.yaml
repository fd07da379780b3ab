{{- /* How much the gateway may make for a guest. The agent limits the mapped namespaces. */}}
{{- if and (include "vk.invited" .) .Values.network }}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "vk.metadata" . | nindent 2 }}
spec:
  hard: {{ (.Files.Get "guest-quota.yaml" | fromYaml).release | toJson }}
{{- end }}
