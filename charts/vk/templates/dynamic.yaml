{{- /* The rights that come with dynamicNamespaces. vk/peering/dynamic.py describes the ConfigMaps. */}}

{{- /* A regular expression for the name of a counterpart: NS-NAME-HASH. */}}
{{- define "vk.counterpart.pattern" -}}
-{{ include "vk.name" . }}-[0-9a-f]{10}$
{{- end }}

{{- /* CEL: whether a provider's namespace is a counterpart of this peering. Takes root, and in
namespace the CEL for the Namespace object. Only the agent and admins can write its labels. */}}
{{- define "vk.counterpart" -}}
{{- if .root.Values.dynamicNamespaces -}}
[dyn({{ .namespace }}).metadata].all(meta, meta.name.matches('{{ include "vk.counterpart.pattern" .root }}') && meta.?labels[?'vk/dynamic'].orValue('') == 'true' && meta.labels[?'vk/peering'].orValue('') == '{{ include "vk.name" .root }}' && meta.labels[?'vk/consumer'].orValue('') == '{{ include "vk.consumerId" .root }}')
{{- else -}}
false
{{- end -}}
{{- end }}

{{- /* CEL: whether the name of a provider's namespace is a mapped one's or like a counterpart's,
for where its labels cannot be read. Takes root, and in name the CEL for that name. */}}
{{- define "vk.mappedName" -}}
({{ .name }} in {{ include "vk.mapped" .root }}{{ if .root.Values.dynamicNamespaces }} || {{ .name }}.matches('{{ include "vk.counterpart.pattern" .root }}'){{ end }})
{{- end }}

{{- /* The ClusterRole with which the agent sees whether a released counterpart is empty. */}}
{{- define "vk.contentsRole" -}}
vk:{{ include "vk.name" . }}:contents:for:{{ include "vk.consumerId" . }}
{{- end }}

{{- define "vk.rules.counterparts.read" }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames:
    - {{ include "vk.fullname" . }}-counterparts
    {{- if eq .Values.side "provider" }}
    - {{ include "vk.fullname" . }}-requests
    {{- end }}
  verbs: [get, list, watch]
{{- end }}

{{- define "vk.rules.counterparts.write" }}
{{- include "vk.rules.counterparts.read" . }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "vk.fullname" . }}-counterparts]
  verbs: [create, patch]
{{- end }}

{{- define "vk.rules.counterparts.request" }}
{{- include "vk.rules.counterparts.read" . }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "vk.fullname" . }}-requests]
  verbs: [create, patch]
{{- end }}

{{- /* agent-guard.yaml holds these to the counterparts. */}}
{{- define "vk.rules.counterparts.agent" }}
- apiGroups: [""]
  resources: [namespaces]
  verbs: [patch, delete]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: [{{ include "vk.contentsRole" . | quote }}]
  verbs: [bind]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  resourceNames: [{{ include "vk.contentsRole" . | quote }}]
  verbs: [create, patch]
{{- end }}

{{- if .Values.dynamicNamespaces }}
{{- $name := include "vk.name" . }}
{{- $vk := dict "root" . "namespace" .Release.Namespace "account" (include "vk.fullname" .) }}
{{- $write := dict "name" (printf "vk:%s:counterparts" $name) "rules" "vk.rules.counterparts.write" }}
{{- if eq .Values.side "consumer" }}
{{- include "vk.grant" (merge $write $vk) }}
{{- else }}
{{- $agent := dict "root" . "account" (printf "vk-%s-agent" $name) }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:requests" $name) "rules" "vk.rules.counterparts.request") $vk) }}
{{- include "vk.grant" (merge $write $agent $vk) }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:counterparts:for:%s" $name (include "vk.consumerId" .)) "rules" "vk.rules.counterparts.agent") $agent) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- dict "name" (include "vk.contentsRole" .) "labels" (include "vk.labels" . | fromYaml) | toYaml | nindent 2 }}
rules:
  - {apiGroups: ["*"], resources: ["*"], verbs: [list]}
{{- end }}
{{- end }}
