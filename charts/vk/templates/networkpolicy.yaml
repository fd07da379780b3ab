{{- if and (eq .Values.side "consumer") .Values.networkPolicy.enabled }}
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
    {{- if not (include "vk.dials" .) }}
    # The agent arrives through the API server, as calls to the kubelet port do.
    - ports: [{port: link}]
      from: {{ toJson .Values.networkPolicy.kubeletFrom }}
    {{- end }}
{{- end }}
