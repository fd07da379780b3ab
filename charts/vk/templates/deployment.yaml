{{- if eq .Values.side "consumer" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "vk.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  revisionHistoryLimit: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "vk.selector" . | nindent 6 }}
  template:
    metadata: {{- include "vk.podMetadata" . | nindent 6 }}
    spec:
      {{- include "vk.pod" (dict "Values" .Values "Release" .Release "lowPorts" (not (include "vk.dials" .))) | nindent 6 }}
      serviceAccountName: {{ include "vk.fullname" . }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.lingerSeconds 20 }}
      containers:
        - {{- include "vk.container" . | nindent 10 }}
          args: [node, {{ include "vk.name" . | quote }}]
          ports:
            - {name: kubelet, containerPort: 10250}
            - {name: metrics, containerPort: 9090}
            {{- if not (include "vk.dials" .) }}
            - {name: link, containerPort: 443}
            {{- end }}
          {{- include "vk.probes" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "vk.metadata" . | nindent 2 }}
spec:
  selector: {{- include "vk.selector" . | nindent 4 }}
  ports:
    - {name: kubelet, port: 10250, targetPort: kubelet}
    - {name: metrics, port: 9090, targetPort: metrics}
    {{- if not (include "vk.dials" .) }}
    - {name: link, port: 8443, targetPort: link}
    {{- end }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "vk.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "vk.selector" . | nindent 6 }}
{{- end }}
{{- end }}
