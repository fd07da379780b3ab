{{- if include "vk.runsHere" . }}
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
    metadata:
      {{- $labels := merge (include "vk.selector" . | fromYaml) (include "vk.labels" . | fromYaml) .Values.podLabels }}
      labels: {{- toYaml $labels | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "vk.pod" . | nindent 6 }}
      serviceAccountName: {{ include "vk.fullname" . }}
      automountServiceAccountToken: true
      {{- /* They tell vk its Service's address. A gateway's Services would overfill the environment. */}}
      enableServiceLinks: {{ not .Values.network }}
      terminationGracePeriodSeconds: {{ add .Values.lingerSeconds 20 }}
      containers:
        - {{- include "vk.container" . | nindent 10 }}
          args: {{- include "vk.arguments" . | nindent 12 }}
          ports:
            - {name: kubelet, containerPort: 10250}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
      {{- if eq .Values.runOn "consumer" }}
          volumeMounts:
            - {name: provider, mountPath: /etc/vk/provider, readOnly: true}
      volumes:
        - name: provider
          secret:
            secretName: {{ include "vk.fullname" . }}-provider
      {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "vk.metadata" . | nindent 2 }}
spec:
  selector: {{- include "vk.selector" . | nindent 4 }}
  ports:
    - {name: kubelet, port: 10250, targetPort: kubelet}
    - {name: metrics, port: 9090, targetPort: metrics}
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
