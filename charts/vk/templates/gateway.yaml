{{- if .Values.network }}
{{- $name := include "vk.name" . }}
{{- $fullname := printf "vk-%s-gateway" $name }}
{{- $dials := include "vk.dials" . }}
{{- $provider := eq .Values.side "provider" }}
{{- $gateway := dict "Values" .Values "Release" .Release "component" "gateway" "lowPorts" true "labels" (dict "vk/gateway" $name) }}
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
    metadata: {{- include "vk.podMetadata" $gateway | nindent 6 }}
    spec:
      {{- include "vk.pod" $gateway | nindent 6 }}
      serviceAccountName: {{ $fullname }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      containers:
        - {{- include "vk.container" $gateway | nindent 10 }}
          args: [gateway, {{ quote $name }}, --side={{ .Values.side }}]
          {{- /* vk/peering/network.py says why each has its number. */}}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: status, containerPort: 443}
            {{- if not $dials }}
            - {name: link, containerPort: 10250}
            - {name: direct-link, containerPort: 8443}
            {{- end }}
            {{- if .Values.podIps }}
            - {name: routers, containerPort: 8081}
            {{- end }}
            {{- if $provider }}
            - {name: dns, containerPort: 53, protocol: UDP}
            {{- end }}
          {{- /* Readiness does not depend on the link: DNS goes on, and a dial needs a ready pod. */}}
          {{- include "vk.probes" . | nindent 10 }}
{{- /* The pods of an earlier chart have no port named dns, and running pods need DNS while those are
replaced. So a Service that leads to 5353 stays so, and asks the first new pod to change that. Argo CD
looks nothing up, and instead applies the Service after the Deployment. */}}
{{- $dnsTarget := "dns" }}
{{- $notes := dict }}
{{- if $provider }}
{{- $_ := set $notes "argocd.argoproj.io/sync-wave" "1" }}
{{- range dig "spec" "ports" list (lookup "v1" "Service" .Release.Namespace $fullname) }}
{{- if and (eq .name "dns") (ne (toString .targetPort) "dns") }}
{{- $dnsTarget = 5353 }}
{{- $_ := set $notes "vk/move-dns-port" "true" }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- toYaml (merge (dict "annotations" $notes) $metadata) | nindent 2 }}
spec:
  selector: {{- include "vk.selector" $gateway | nindent 4 }}
  ports:
    - {name: metrics, port: 8080}
    {{- if not $dials }}
    - {name: link, port: 8443, targetPort: link}
    {{- end }}
    {{- if .Values.podIps }}
    - {name: routers, port: 8081, targetPort: routers}
    {{- end }}
    {{- if $provider }}
    - {name: dns, port: 53, targetPort: {{ $dnsTarget }}, protocol: UDP}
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
