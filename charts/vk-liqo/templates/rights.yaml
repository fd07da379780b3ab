apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hook.labels" . | nindent 4 }}
{{- range $scope := list "cluster" "authorities" "servers" "report" }}
{{- $namespace := get (dict "authorities" "kube-system" "servers" "default" "report" $.Release.Namespace) $scope }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $name := printf "vk-liqo:%s:%s:%s" $.Release.Namespace $.Release.Name $scope }}
{{- $metadata := dict "name" $name "labels" (include "hook.labels" $ | fromYaml) }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
{{- if eq $scope "cluster" }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create, get]
  # This gets a certificate for any node name: RBAC cannot narrow it. See docs/security.md.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/nodeclient]
    verbs: [create]
{{- else if eq $scope "authorities" }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-root-ca.crt, extension-apiserver-authentication]
    verbs: [get]
{{- else if eq $scope "servers" }}
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
{{- else }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, patch, delete]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    namespace: {{ $.Release.Namespace | quote }}
    name: {{ $.Release.Name | quote }}
{{- end }}
