{{- if .Values.network }}
{{- $name := include "vk.name" . }}
{{- $fullname := printf "vk-%s-gateway" $name }}
{{- $dials := include "vk.runsHere" . }}
{{- $gateway := dict "Values" .Values "Release" .Release "component" "gateway" "resources" .Values.gateway.resources }}
{{- $metadata := dict "name" $fullname "namespace" .Release.Namespace "labels" (include "vk.labels" . | fromYaml) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  replicas: {{ int .Values.gateway.replicas }}
  revisionHistoryLimit: 3
  # Time for a new replica to get its links before an old one stops.
  minReadySeconds: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "vk.selector" $gateway | nindent 6 }}
  template:
    metadata:
      {{- $labels := merge (dict "vk/gateway" $name) (include "vk.selector" $gateway | fromYaml) (include "vk.labels" . | fromYaml) .Values.podLabels }}
      labels: {{- toYaml $labels | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "vk.pod" $gateway | nindent 6 }}
      serviceAccountName: {{ $fullname }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      containers:
        - {{- include "vk.container" $gateway | nindent 10 }}
          args:
            - gateway
            - {{ quote $name }}
            - --side={{ .Values.side }}
            - --consumer-id={{ .Values.consumerId }}
            - --log-format={{ .Values.logFormat }}
            - --log-level={{ .Values.logLevel }}
            {{- range $local, $remote := include "vk.namespaces" . | fromJson }}
            - --offload={{ $local }}={{ $remote }}
            {{- end }}
            {{- if eq .Values.side "consumer" }}
            {{- range .Values.expose }}
            - {{ printf "--expose=%s" . | quote }}
            {{- end }}
            {{- with .Values.guest }}
            - {{ printf "--guest=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.routedPodNetwork }}
            - --routed-pod-network
            {{- end }}
            {{- if and $dials .Values.linkAddress }}
            - {{ printf "--link-address=%s" .Values.linkAddress | quote }}
            {{- else if $dials }}
            - --remote-kubeconfig=/etc/vk/link/kubeconfig
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
            {{- if not $dials }}
            - {name: link, containerPort: 8443}
            {{- end }}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          # It does not depend on the link: DNS goes on without one, and a dial needs a ready pod.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
      {{- if and $dials (not .Values.linkAddress) }}
          volumeMounts:
            - {name: link, mountPath: /etc/vk/link, readOnly: true}
      volumes:
        - name: link
          secret:
            secretName: vk-{{ $name }}-link
            items: [{key: kubeconfig, path: kubeconfig}]
      {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector: {{- include "vk.selector" $gateway | nindent 4 }}
  ports:
    - {name: metrics, port: 8080}
    {{- if not $dials }}
    - {name: link, port: 8443}
    {{- end }}
    {{- if eq .Values.side "provider" }}
    - {name: dns, port: 53, targetPort: 5353, protocol: UDP}
    - {name: dns-tcp, port: 53, targetPort: 5353}
    {{- end }}
{{- if gt (int .Values.gateway.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "vk.selector" $gateway | nindent 6 }}
{{- end }}
{{- else if or .Values.expose .Values.linkAddress }}
{{- fail "expose and linkAddress have no use without the gateways. Set network to true." }}
{{- end }}
