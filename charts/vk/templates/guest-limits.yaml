{{- /* How much a guest may have. */}}
{{- if include "vk.invited" . }}
{{- $terms := .Values.invitation }}
{{- $defaults := .Files.Get "guest-quota.yaml" | fromYaml }}
{{- $metadata := include "vk.metadata" . | fromYaml }}
{{- if .Values.network }}
apiVersion: v1
kind: ResourceQuota
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  hard: {{ toJson $defaults.release }}
{{- end }}

{{- $requests := dict }}
{{- $limit := dict "type" "Container" "defaultRequest" $requests }}
{{- if not (hasKey $terms.quota "limits.ephemeral-storage") }}
{{- /* Without a request of its own, a container would reserve the whole default limit. */}}
{{- $_ := set $requests "ephemeral-storage" "0" }}
{{- $_ = set $limit "max" (dict "ephemeral-storage" $terms.allow.ephemeralStorage) }}
{{- $_ = set $limit "default" $limit.max }}
{{- end }}
{{- /* Under a quota on requests, a pod that states none would be refused. */}}
{{- range $resource, $amount := dict "cpu" "10m" "memory" "32Mi" "ephemeral-storage" "1Mi" }}
{{- if or (hasKey $terms.quota $resource) (hasKey $terms.quota (printf "requests.%s" $resource)) }}
{{- $_ := set $requests $resource $amount }}
{{- end }}
{{- end }}

{{- range include "vk.guest.namespaces" . | fromJsonArray }}
{{- $_ := set $metadata "namespace" . }}
---
apiVersion: v1
kind: ResourceQuota
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  hard: {{ merge (dict) (get $terms.namespaceQuota . | default dict) $terms.quota $defaults.namespace | toJson }}
{{- if $requests }}
---
apiVersion: v1
kind: LimitRange
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  limits: [{{ toJson $limit }}]
{{- end }}
{{- end }}
{{- end }}
