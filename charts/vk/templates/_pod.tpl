{{/* The templates here take the root, or for a pod that is not vk's own a dict of Values, Release
and component. The values under the component's name, such as agent.resources, then apply. */}}

{{/* A pod template's labels and annotations. Takes further labels under `labels`. */}}
{{- define "vk.podMetadata" -}}
{{- $labels := merge dict (.labels | default dict) (include "vk.selector" . | fromYaml) (include "vk.labels" . | fromYaml) (.Values.podLabels | default dict) -}}
{{- $annotations := merge (dict "vk/options" (include "vk.restartHash" .)) (.Values.podAnnotations | default dict) -}}
{{- dict "labels" $labels "annotations" $annotations | toYaml -}}
{{- end -}}

{{/* The probes of a container with a port named `metrics`. */}}
{{- define "vk.probes" -}}
startupProbe:
  httpGet: {path: /livez, port: metrics}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 180
livenessProbe:
  httpGet: {path: /livez, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end -}}

{{/* As JSON, the values that can name a cluster's nodes, classes and Secrets. A component's own
replace the release's, even if they are empty. */}}
{{- define "vk.podValues" -}}
{{- $values := pick .Values "imagePullSecrets" "nodeSelector" "priorityClassName" "env" -}}
{{- range $key, $own := get .Values (.component | default "") | default dict -}}
{{- if not (kindIs "invalid" $own) }}{{ $_ := set $values $key $own }}{{ end -}}
{{- end -}}
{{- toJson $values -}}
{{- end -}}

{{/* The parts of a pod's spec that the Deployments and the Jobs share. With `lowPorts`, the pod may
listen below port 1024. */}}
{{- define "vk.pod" -}}
securityContext:
  runAsNonRoot: true  # The image names the user. OpenShift refuses a fixed one here.
  seccompProfile: {type: RuntimeDefault}
  {{- if .lowPorts }}
  sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "0"}]
  {{- end }}
{{- range $field := list "imagePullSecrets" "nodeSelector" "priorityClassName" }}
{{- with get (include "vk.podValues" $ | fromJson) $field }}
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
resources: {{ toJson (.resources | default (get .Values (.component | default "") | default dict).resources | default .Values.resources) }}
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
  {{- range (include "vk.podValues" . | fromJson).env }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}
