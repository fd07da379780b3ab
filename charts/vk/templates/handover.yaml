{{- /* A Job that runs before an upgrade. vk/install/handover.py says what it does, and why. */}}
{{- define "vk.handover.role" -}}
vk:{{ include "vk.name" . }}:handover{{ include "vk.gateway.for" . }}
{{- end }}

{{- define "vk.rules.handover" }}
{{- $name := include "vk.name" . }}
{{- $earlier := list (include "vk.gateway.role" .) }}
{{- if eq .Values.side "provider" }}
{{- $earlier = append $earlier (printf "vk:%s:for:%s" $name (include "vk.consumerId" .)) }}
- apiGroups: ["", networking.k8s.io]
  resources: [resourcequotas, limitranges, networkpolicies]
  resourceNames: [vk-{{ $name }}]
  verbs: [get, patch]
{{- else }}
{{- $earlier = concat $earlier (list (printf "vk:%s:autonomy" $name) (printf "vk:%s:volumes" $name)) }}
{{- end }}
# Even to annotate a Role takes `escalate`, and to annotate its binding takes `bind`.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles]
  resourceNames: {{ toJson $earlier }}
  verbs: [get, patch, escalate, bind]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  resourceNames: {{ toJson $earlier }}
  verbs: [get, patch]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterrolebindings]
  resourceNames: [{{ include "vk.handover.role" . | quote }}]
  verbs: [delete]
{{- end }}

{{- define "vk.rules.handover.home" }}
{{- $fullname := include "vk.fullname" . }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames:
    - {{ $fullname }}-link-token
    {{- if eq .Values.side "provider" }}
    - {{ $fullname }}-link
    - {{ $fullname }}-token
    {{- end }}
  verbs: [get, patch]
{{- if eq .Values.side "provider" }}
- apiGroups: [""]
  resources: [serviceaccounts]
  resourceNames: [{{ $fullname }}-invitation]
  verbs: [get, patch]
{{- end }}
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  resourceNames: [{{ include "vk.handover.role" . | quote }}]
  verbs: [delete]
{{- end }}

{{- /* Only an earlier chart's release has no options. `helm template` finds none either. */}}
{{- $isEarlier := not (lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-options" (include "vk.fullname" .))) }}
{{- /* With --reuse-values, the value is missing in just the upgrade that needs the Job. */}}
{{- if and $isEarlier (ne (toString .Values.handover) "false") }}
{{- $name := include "vk.name" . }}
{{- $pod := ternary (dict "Values" .Values "Release" .Release "component" "agent") . (eq .Values.side "provider") }}
{{- /* No peering's name has a dot, so this cannot be another peering's account. */}}
{{- $account := printf "vk-%s.handover" $name }}
{{- $hook := dict "helm.sh/hook" "pre-upgrade" "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- $labels := include "vk.labels" . | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- dict "name" $account "namespace" .Release.Namespace "labels" $labels "annotations" $hook | toYaml | nindent 2 }}
{{- $grant := dict "root" . "name" (include "vk.handover.role" .) "account" $account "annotations" $hook }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.handover") $grant) }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.handover.home" "namespace" .Release.Namespace) $grant) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: vk-{{ $name }}-handover
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
  annotations:
    helm.sh/hook: pre-upgrade
    # A Job that failed stays for an hour, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0  # A second pod would have no rights.
  activeDeadlineSeconds: 240  # Less than Helm's timeout, so that Helm deletes the Job's rights.
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- merge dict $labels (.Values.podLabels | default dict) | toYaml | nindent 8 }}
    spec:
      {{- include "vk.pod" $pod | nindent 6 }}
      serviceAccountName: {{ $account }}
      restartPolicy: Never
      containers:
        - {{- include "vk.container" $pod | nindent 10 }}
          args:
            - handover
            - {{ quote $name }}
            {{- if eq .Values.side "provider" }}
            - {{ printf "--consumer-id=%s" (include "vk.consumerId" .) | quote }}
            {{- end }}
            {{- range $local, $remote := include "vk.namespaces" . | fromJson }}
            - --offload={{ $local }}={{ $remote }}
            {{- end }}
{{- end }}
