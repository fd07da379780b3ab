{{- /* The objects of the other templates, without hooks. `vk doctor` looks for each. */}}
{{- define "vk.objects" }}
{{- $objects := list }}
{{- range include "vk.templates" . | fromJsonArray }}
{{- range regexSplit "(?m)^---$" (include (print $.Template.BasePath "/" .) $) -1 }}
{{- $object := fromYaml . }}
{{- if and $object.kind (not (dig "metadata" "annotations" "helm.sh/hook" "" $object)) }}
{{- $objects = append $objects (merge (pick $object "apiVersion" "kind") (pick $object.metadata "namespace" "name")) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $objects }}
{{- end }}

{{- /* The release's pods watch this, so a change of it replaces none of them. */}}
{{- if eq (.Values.runOn | default "") "provider" }}
{{- fail "runOn is gone, as vk always runs in the consumer. For a provider that the consumer cannot reach, take runOn out and set dialFrom: provider." }}
{{- end }}
{{- $options := include "vk.options" . | fromJson }}
{{- if eq .Values.side "provider" }}
{{- $_ := set $options "consumerId" (include "vk.consumerId" .) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vk.fullname" . }}-options
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vk.labels" . | nindent 4 }}
data:
  options.json: {{ toJson $options | quote }}
  objects.json: {{ include "vk.objects" . | quote }}
