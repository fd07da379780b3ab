{{- /* Renders the objects in the chart's folder consumer/, which `vk run` applies too. */}}
{{- $classes := get (.Values.remote | default dict) "storageClass" | default list }}
{{- $classes = ternary (list $classes) $classes (kindIs "string" $classes) }}
{{- if and (compact $classes) (not .Values.volumes) }}
{{- fail "remote.storageClass has no use without volumes: true. Set that, or leave it out." }}
{{- end }}
{{- if eq .Values.side "consumer" }}
{{- $files := list "runtime-class" "node" "autonomy" }}
{{- if .Values.approveServing }}
{{- $files = append $files "serving" }}
{{- end }}
{{- if .Values.volumes }}
{{- $files = concat $files (list "volumes" "storage-class") }}
{{- end }}
{{- if .Values.routedPodNetwork }}
{{- $files = append $files "routed" }}
{{- end }}
{{- $marks := dict "vk/release" (printf "%s/%s" .Release.Namespace .Release.Name) }}
{{- with .Values.guest }}
{{- $_ := set $marks "vk/guest" . }}
{{- end }}
{{- if .Values.network }}
{{- $_ := set $marks "vk/network" "true" }}
{{- end }}
{{- $namespaces := include "vk.namespaces" . | fromJson | keys | sortAlpha | toJson }}
{{- $dynamic := not (empty .Values.dynamicNamespaces) | toString }}
{{- range $files }}
{{- $text := printf "consumer/%s.yaml" . | $.Files.Get }}
{{- $text = $text | replace "${NAME}" (include "vk.name" $) | replace "${HOME}" $.Release.Namespace | replace "${NAMESPACES}" $namespaces | replace "${DYNAMIC}" $dynamic }}
{{- range regexSplit "(?m)^---" $text -1 }}
{{- $object := fromYaml . }}
{{- $_ := set $object.metadata "labels" (include "vk.labels" $ | fromYaml) }}
{{- if eq $object.kind "RuntimeClass" }}
{{- $_ := set $object.metadata "annotations" $marks }}
{{- else if eq $object.kind "ClusterRole" }}
{{- $_ := set $object.metadata "annotations" (pick $marks "vk/release") }}
{{- end }}
---
{{ toYaml $object }}
{{- if and (eq $object.kind "StorageClass") $classes }}
{{- range rest $classes | uniq }}
{{- if not . }}
{{- fail "only the first class of remote.storageClass may be empty. Name the others." }}
{{- end }}
{{- $_ := set $object.metadata "name" (printf "%s-%s" (include "vk.name" $) .) }}
---
{{ set $object "parameters" (dict "vk/remote-storage-class" .) | toYaml }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
