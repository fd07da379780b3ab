{{- define "vk.name" -}}
{{- $name := .Values.name | default .Release.Name -}}
{{- if or (gt (len $name) 40) (contains "." $name) -}}
{{- fail (printf "%q cannot name a peering. Set `name` to at most 40 letters, digits and '-'." $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "vk.fullname" -}}
vk-{{ include "vk.name" . }}
{{- end -}}

{{/* Not empty if this release's cluster dials the other's API server. */}}
{{- define "vk.dials" -}}
{{- if eq .Values.side (.Values.dialFrom | default "consumer") }}yes{{ end -}}
{{- end -}}

{{/* What the provider calls this consumer. Only the provider's release can derive it. */}}
{{- define "vk.consumerId" -}}
{{- .Values.consumerId | default (printf "%s/%s" .Release.Namespace (include "vk.name" .) | sha256sum | trunc 32) -}}
{{- end -}}

{{- define "vk.selector" -}}
app.kubernetes.io/name: vk
app.kubernetes.io/component: {{ .component | default "node" }}
vk/peering: {{ include "vk.name" . | quote }}
{{- end -}}

{{- define "vk.labels" -}}
app.kubernetes.io/name: vk
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
vk/peering: {{ include "vk.name" . | quote }}
{{- if eq .Values.side "provider" }}
vk/consumer: {{ include "vk.consumerId" . | quote }}
{{- end }}
{{- end -}}

{{- define "vk.metadata" -}}
name: {{ include "vk.fullname" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "vk.labels" . | nindent 2 }}
{{- end -}}

{{/* JSON that maps each consumer namespace to the provider's. */}}
{{- define "vk.namespaces" -}}
{{- $mapped := dict -}}
{{- if not (or .Values.offload .Values.dynamicNamespaces) -}}
{{- fail "a peering needs a namespace. Set offload or dynamicNamespaces." -}}
{{- end -}}
{{- range .Values.offload -}}
{{- $local := splitList "=" . | first -}}
{{- $remote := ternary (splitList "=" . | last) (printf "%s-%s" . (include "vk.name" $)) (contains "=" .) -}}
{{- if gt (len $remote) 63 -}}
{{- fail (printf "the provider namespace %s is longer than 63 characters. Offload %s=REMOTE with a shorter one." $remote $local) -}}
{{- end -}}
{{- if or (hasKey $mapped $local) (has $remote (values $mapped)) -}}
{{- fail (printf "offload names a namespace of %s twice. Map each to one of its own." .) -}}
{{- end -}}
{{- if eq $.Release.Namespace (ternary $local $remote (eq $.Values.side "consumer")) -}}
{{- fail (printf "offloaded pods could mount vk's keys in the namespace %s. Install the release in a namespace of its own." $.Release.Namespace) -}}
{{- end -}}
{{- $_ := set $mapped $local $remote -}}
{{- end -}}
{{- toJson $mapped -}}
{{- end -}}

{{/* A role and its binding. Takes root, name, rules (a template), user, account or accounts,
and perhaps namespace and annotations. */}}
{{- define "vk.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (hasKey . "namespace") -}}
{{- $metadata := pick . "name" "namespace" "annotations" -}}
{{- $_ := set $metadata "labels" (include "vk.labels" .root | fromYaml) }}
{{- /* `vk doctor` finds a release by this, also when its other objects are gone. */}}
{{- $release := dict "vk/release" (printf "%s/%s" .root.Release.Namespace .root.Release.Name) }}
{{- $_ := set $metadata "annotations" (merge $release (.annotations | default dict)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- include .rules .root | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name | quote }}
subjects:
{{- if hasKey . "user" }}
  - apiGroup: rbac.authorization.k8s.io
    kind: User
    name: {{ .user | quote }}
{{- else }}
{{- range .accounts | default (list .account) }}
  - kind: ServiceAccount
    namespace: {{ $.root.Release.Namespace | quote }}
    name: {{ quote . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* A policy's validation that refuses a Secret which passes for a revision of this release. The
admin's next `helm upgrade` or `helm rollback` would apply that with an admin's rights. */}}
{{- define "vk.noHelmRevision" -}}
{{- $elsewhere := printf "request.kind.kind != 'Secret' || request.namespace != '%s'" .Release.Namespace -}}
{{- $unlabelled := "(object == null ? oldObject : object).metadata.?labels.?owner.orValue('') != 'helm'" -}}
{{- $message := "a Secret may not have the label owner=helm, with which it passes for a revision of a Helm release" -}}
{{- dict "message" $message "expression" (printf "%s || %s" $elsewhere $unlabelled) | toRawJson -}}
{{- end -}}
