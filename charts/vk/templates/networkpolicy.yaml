{{- if and (include "vk.runsHere" .) .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "vk.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "vk.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: kubelet}]
      from: {{ toJson .Values.networkPolicy.kubeletFrom }}
    - ports: [{port: metrics}]
      from: {{ toJson .Values.networkPolicy.metricsFrom }}
{{- end }}
