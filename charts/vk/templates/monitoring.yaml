{{- /* Both sides get the same values, and a provider may have no Prometheus operator. */}}
{{- $hasOperator := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
{{- if and .Values.serviceMonitor.enabled (or (eq .Values.side "consumer") .Values.network $hasOperator) }}
{{- if eq .Values.side "provider" }}
{{- /* Only the ServiceMonitor needs a Service for the agent. */}}
apiVersion: v1
kind: Service
metadata: {{- set (include "vk.metadata" . | fromYaml) "name" (printf "vk-%s-agent" (include "vk.name" .)) | toYaml | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "vk.selector" (dict "Values" .Values "Release" .Release "component" "agent") | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
---
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "vk.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "vk.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vk
      vk/peering: {{ include "vk.name" . | quote }}
  endpoints:
    - port: metrics
{{- end }}
{{- if and (eq .Values.side "consumer") .Values.prometheusRule.enabled }}
{{- $name := include "vk.name" . }}
{{- $ours := printf "job=%q,namespace=%q" (include "vk.fullname" .) .Release.Namespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "vk.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "vk.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec:
  groups:
    - name: {{ include "vk.fullname" . }}
      rules:
        - alert: VkNoLeader
          expr: absent(vk_leader{ {{- $ours -}} } == 1)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No replica keeps the node {{ $name }} alive, so its pods will be evicted.
        - alert: VkProviderUnreachable
          expr: max(vk_provider_reachable{ {{- $ours -}} }) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: The provider of {{ $name }} does not answer.
        - alert: VkTunnelMissing
          expr: max(vk_tunnels_connected{ {{- $ours -}} }) < max(vk_tunnels_wanted{ {{- $ours -}} })
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Logs and exec on {{ $name }} fail through some server. Run vk doctor.
        - alert: VkCertificateExpiring
          # Well past the point of renewal, whatever the lifetime.
          expr: min by (kind) (vk_certificate_expiry_timestamp_seconds{ {{- $ours -}} }) - time() < {{ div .Values.certificateLifetime 8 }}
          labels: {severity: warning}
          annotations:
            summary: A certificate of {{ $name }} is not being renewed. Read vk's log.
        - alert: VkReconcileFailing
          expr: sum by (queue) (rate(vk_reconcile_errors_total{ {{- $ours -}} }[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: vk keeps failing to bring objects of {{ $name }} up to date. Read its log.
        - alert: VkCacheStale
          expr: max by (cluster) (vk_stale_caches{ {{- $ours -}} }) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: vk is not following a cluster of {{ $name }}. Run vk doctor.
        {{- if .Values.network }}
        - alert: VkLinkDown
          expr: absent(vk_gateway_links_up{job="vk-{{ $name }}-gateway",namespace={{ quote .Release.Namespace }}} > 0)
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: No Service is carried between the clusters of {{ $name }}. Run vk doctor.
        {{- end }}
        - alert: VkRightsRefused
          expr: sum by (cluster) (rate(vk_api_errors_total{ {{- $ours -}} ,code=~"401|403"}[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: A cluster keeps refusing the requests of {{ $name }}. Run vk doctor.
{{- end }}
{{- if and (eq .Values.side "consumer") .Values.grafanaDashboard.enabled }}
{{- $dashboard := .Files.Get "dashboard.json" | fromJson }}
{{- /* Grafana refuses two dashboards with one uid or title, so each peering has its own. */}}
{{- $_ := set $dashboard "title" (printf "vk: %s" (include "vk.name" .)) }}
{{- $_ = set $dashboard "uid" (printf "vk-%s" (include "vk.name" . | sha256sum | trunc 16)) }}
{{- $chosen := dict "namespace" .Release.Namespace "job" (include "vk.fullname" .) }}
{{- range $variable := $dashboard.templating.list }}
{{- with get $chosen $variable.name }}
{{- $_ = set $variable "current" (dict "text" . "value" .) }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vk.fullname" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "vk.labels" . | fromYaml) .Values.grafanaDashboard.labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  {{ include "vk.fullname" . }}.json: {{ toJson $dashboard | quote }}
{{- end }}
