{{- /* Generated from vk/install/chart_values.py by `python -m vk.install.chart_files`. */ -}}
{{- if gt (len (toJson .Values.podAnnotations)) 262144 }}
{{- fail "podAnnotations are past their limit: 256 KiB in all. Give fewer." }}
{{- end }}
{{- if gt (len (toJson .Values)) 1048576 }}
{{- fail "the values are past their limit: 1 MiB in all. Give fewer." }}
{{- end }}
