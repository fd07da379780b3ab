{{- /* A test holds these rules, and the provider's, equal to vk/daemon/grants.py. */}}
{{- define "vk.rules.node" }}
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/selfnodeclient]
  verbs: [create]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
{{- if .Values.approveServing }}
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/approval]
  verbs: [update]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [kubernetes.io/kubelet-serving]
  verbs: [approve]
{{- end }}
- apiGroups: [""]
  resources: [users]
  resourceNames: ["vk:autonomy:{{ include "vk.name" . }}"]
  verbs: [impersonate]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  resourceNames: ["vk-{{ include "vk.name" . }}-tolerations"]
  verbs: [get]
{{- if .Values.volumes }}
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch]
- apiGroups: [storage.k8s.io]
  resources: [storageclasses]
  verbs: [get, list, watch]
{{- end }}
{{- end }}

{{- define "vk.rules.authorities" }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [kube-root-ca.crt, extension-apiserver-authentication]
  verbs: [get]
{{- end }}

{{- define "vk.rules.servers" }}
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  resourceNames: [kubernetes]
  verbs: [list, watch]
{{- end }}

{{- if eq .Values.side "consumer" }}
{{- $name := include "vk.name" . }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ quote $name }}
  labels: {{- include "vk.labels" . | nindent 4 }}
  annotations:
    vk/release: {{ .Release.Namespace }}/{{ .Release.Name }}
    vk/run-on: {{ .Values.runOn }}
    {{- with .Values.guest }}
    vk/guest: {{ quote . }}
    {{- end }}
    {{- if .Values.network }}
    vk/network: "true"
    {{- end }}
handler: vk
scheduling:
  nodeSelector:
    vk/virtual-node: {{ quote $name }}
  tolerations:
    - {key: vk/virtual-node, operator: Equal, value: {{ quote $name }}, effect: NoSchedule}
    - {key: node.kubernetes.io/network-unavailable, operator: Exists}
    - {key: node.cilium.io/agent-not-ready, operator: Exists}
{{- $node := dict "root" . "name" (printf "vk:%s" $name) "user" (printf "system:node:%s" $name) }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.node") $node) }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.authorities" "namespace" "kube-system") $node) }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.servers" "namespace" "default") $node) }}
{{- end }}
