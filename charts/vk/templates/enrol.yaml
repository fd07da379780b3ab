{{- define "vk.rules.enrol" }}
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [create, get]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/approval]
  verbs: [update]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [kubernetes.io/kube-apiserver-client-kubelet]
  verbs: [approve]
- apiGroups: [""]
  resources: [nodes]
  resourceNames: [{{ include "vk.name" . | quote }}]
  verbs: [get]
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [kube-root-ca.crt, extension-apiserver-authentication]
  verbs: [get]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  resourceNames: [kubernetes]
  verbs: [get]
# The Job deletes its own binding as it ends, in case helm is no longer there to do so.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterrolebindings]
  resourceNames: ["vk:{{ include "vk.name" . }}:enrol"]
  verbs: [delete]
{{- end }}

{{- define "vk.rules.firstKeys" }}
{{- include "vk.rules.keys" . }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
{{- end }}

{{- if and (eq .Values.side "consumer") .Values.enrol.enabled }}
{{- $name := include "vk.name" . }}
{{- /* No peering's name has a dot, so this cannot be another peering's account. */}}
{{- $account := printf "vk-%s.enrol" $name }}
{{- $role := printf "vk:%s:enrol" $name }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vk.labels" . | nindent 4 }}
  annotations: {{- toYaml $hook | nindent 4 }}
{{- $grant := dict "root" . "name" $role "account" $account "annotations" $hook }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.enrol") $grant) }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.firstKeys" "namespace" .Release.Namespace) $grant) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: vk-{{ $name }}-enrol
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vk.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    # A Job that failed stays for an hour, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0  # A second pod would have no rights.
  activeDeadlineSeconds: {{ int .Values.enrol.timeoutSeconds }}
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- merge (include "vk.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
    spec:
      {{- include "vk.pod" . | nindent 6 }}
      serviceAccountName: {{ $account }}
      restartPolicy: Never
      containers:
        - {{- include "vk.container" . | nindent 10 }}
          args:
            - enrol
            - {{ quote $name }}
            - --state-secret={{ .Release.Namespace }}/vk-{{ $name }}-keys
            - --certificate-lifetime={{ int .Values.certificateLifetime }}
            - --drop-binding={{ $role }}
{{- end }}
