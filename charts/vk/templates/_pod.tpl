{{/* The parts of a pod's spec that the Deployments and the enrolment Job share. */}}
{{- define "vk.pod" -}}
securityContext:
  runAsNonRoot: true  # The image names the user. OpenShift refuses a fixed one here.
  seccompProfile: {type: RuntimeDefault}
{{- range $field := list "imagePullSecrets" "nodeSelector" "priorityClassName" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
tolerations:
  {{- range .Values.tolerations }}
  - {{ toJson . }}
  {{- end }}
  # Leave a dead node well before the 300 s after which offloaded pods would be evicted.
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
affinity:
  # Never on a virtual node, whatever the tolerations: vk would be waiting for itself.
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: vk/virtual-node, operator: DoesNotExist}
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
            - {key: liqo.io/type, operator: NotIn, values: [virtual-node]}
            - {key: kubernetes.io/os, operator: NotIn, values: [windows]}
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- include "vk.selector" . | nindent 14 }}
{{- end -}}

{{- define "vk.container" -}}
name: vk
image: {{ required "image is needed, since this chart is not a published one. Build one from vk's Dockerfile and push it." .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ toJson (.resources | default .Values.resources) }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  # The pod's own cluster is never behind the proxy.
  - name: NO_PROXY
    value: {{ prepend .Values.proxy.noProxy "$(KUBERNETES_SERVICE_HOST)" | join "," | quote }}
  {{- with .Values.proxy.url }}
  - name: HTTPS_PROXY
    value: {{ quote . }}
  {{- end }}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* The arguments of `vk run`. */}}
{{- define "vk.arguments" -}}
{{- $v := .Values -}}
{{- $fullname := include "vk.fullname" . -}}
{{- $args := list "run" (include "vk.name" .) "--metrics-port=9090" -}}
{{- $args = append $args (printf "--state-secret=%s/%s-keys" .Release.Namespace $fullname) -}}
{{- if eq $v.runOn "consumer" -}}
{{- $args = append $args "--remote-kubeconfig=/etc/vk/provider/kubeconfig" -}}
{{- if not $v.network -}}
{{- $args = append $args (printf "--service-ip=$(%s_SERVICE_HOST)" ($fullname | upper | replace "-" "_")) -}}
{{- end -}}
{{- else -}}
{{- $_ := required "server is needed with runOn: provider. Give the consumer's API address as the provider's pods reach it." $v.server -}}
{{- end -}}
{{- concat $args (include "vk.optionArguments" . | fromJsonArray) | toYaml -}}
{{- end -}}

{{/* Those of its arguments that the namespaces and the options become, as a JSON array. */}}
{{- define "vk.optionArguments" -}}
{{- $args := list -}}
{{- range $local, $remote := include "vk.namespaces" . | fromJson -}}
{{- $args = append $args (printf "--offload=%s=%s" $local $remote) -}}
{{- end -}}
{{- range $option := .Files.Get "flags.yaml" | fromYamlArray -}}
{{- $value := $.Values -}}
{{- range $option.path }}{{ $value = get ($value | default dict) . }}{{ end -}}
{{- $args = concat $args (include "vk.flags" (dict "option" $option "value" $value) | fromJsonArray) -}}
{{- end -}}
{{- toJson $args -}}
{{- end -}}

{{/* The flags for one option's value, as a JSON array. */}}
{{- define "vk.flags" -}}
{{- $flags := list -}}
{{- $flag := .option.flag -}}
{{- if eq .option.kind "switch" -}}
  {{- if and .value (not .option.default) }}{{ $flags = list (printf "--%s" $flag) }}{{ end -}}
  {{- if and .option.default (not .value) }}{{ $flags = list (printf "--no-%s" $flag) }}{{ end -}}
{{- else if eq .option.kind "scalar" -}}
  {{- if not (has (toJson .value) (list "null" "\"\"")) -}}
    {{- $flags = list (printf "--%s=%s" $flag (include "vk.text" .value)) -}}
  {{- end -}}
{{- else -}}
  {{- $kind := .option.kind -}}
  {{- range $key, $item := .value | default list -}}
    {{- $text := include (ternary "vk.taint" "vk.text" (eq $kind "tolerations")) $item -}}
    {{- if eq $kind "map" }}{{ $text = printf "%s=%s" $key $text }}{{ end -}}
    {{- $flags = append $flags (printf "--%s=%s" $flag $text) -}}
  {{- end -}}
{{- end -}}
{{- toJson $flags -}}
{{- end -}}

{{/* A number goes through JSON, which writes a large one in full. */}}
{{- define "vk.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end -}}

{{/* The taint that a toleration matches, as KEY[=VALUE][:EFFECT]. */}}
{{- define "vk.taint" -}}
{{- .key }}{{ if ne (.operator | default "Equal") "Exists" }}={{ .value | default "" }}{{ end -}}
{{- with .effect }}:{{ . }}{{ end -}}
{{- end -}}
