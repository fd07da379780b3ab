{{/* What the Deployment's pods and the enrolment's share. */}}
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
image: {{ required "image is needed, since none is published. Build one from vk's Dockerfile and push it." .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ toJson .Values.resources }}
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
{{- $args = append $args (printf "--service-ip=$(%s_SERVICE_HOST)" ($fullname | upper | replace "-" "_")) -}}
{{- else -}}
{{- $_ := required "server is needed with runOn: provider. Give the consumer's API address as the provider's pods reach it." $v.server -}}
{{- end -}}
{{- range $local, $remote := include "vk.namespaces" . | fromJson -}}
{{- $args = append $args (printf "--offload=%s=%s" $local $remote) -}}
{{- end -}}
{{- range $flag, $value := dict "server" $v.server "node-ip" $v.nodeIp "distro" $v.distro "supervisor-tls-name" $v.supervisorTlsName "pod-api-server" $v.podApiServer "remote-runtime-class" $v.remote.runtimeClass "log-format" $v.logFormat "log-level" $v.logLevel "linger" (int $v.lingerSeconds) "certificate-lifetime" (int $v.certificateLifetime) -}}
{{- if $value }}{{ $args = append $args (printf "--%s=%v" $flag $value) }}{{ end -}}
{{- end -}}
{{- range $flag, $on := dict "autonomy" $v.autonomy "routed-pod-network" $v.routedPodNetwork "no-approve-serving" (not $v.approveServing) -}}
{{- if $on }}{{ $args = append $args (printf "--%s" $flag) }}{{ end -}}
{{- end -}}
{{- range $v.supervisors -}}
{{- $args = append $args (printf "--supervisor=%s" .) -}}
{{- end -}}
{{- range $name, $amount := $v.capacity -}}
{{- /* Through JSON, which writes a large number in full. */ -}}
{{- $args = append $args (printf "--resource=%s=%s" $name (toJson $amount | trimAll "\"")) -}}
{{- end -}}
{{- range $key, $value := $v.nodeLabels -}}
{{- $args = append $args (printf "--node-label=%s=%s" $key $value) -}}
{{- end -}}
{{- range $key, $value := $v.remote.nodeSelector -}}
{{- $args = append $args (printf "--remote-node-selector=%s=%s" $key $value) -}}
{{- end -}}
{{- range $v.remote.tolerations -}}
{{- $value := ternary "" (printf "=%s" (.value | default "")) (eq (.operator | default "Equal") "Exists") -}}
{{- $effect := ternary (printf ":%v" .effect) "" (hasKey . "effect") -}}
{{- $args = append $args (printf "--remote-toleration=%s%s%s" .key $value $effect) -}}
{{- end -}}
{{- toYaml $args -}}
{{- end -}}
