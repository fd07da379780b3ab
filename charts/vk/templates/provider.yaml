{{- /* The rights of vk's account in the provider. The agent binds those of the mapped namespaces. */}}

{{- /* The name of the ClusterRole for the mapped namespaces, and of its bindings. Two consumers may
both call this provider by the same name, so it has the consumer's id. */}}
{{- define "vk.mappedRole" -}}
vk:{{ include "vk.name" . }}:mapped:for:{{ include "vk.consumerId" . }}
{{- end }}

{{- define "vk.rules.provider" }}
{{- (.Files.Get "rights/provider.yaml" | fromYaml).cluster | toYaml }}
{{- end }}

{{- define "vk.rules.agentState" }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "vk.fullname" . }}-status, {{ include "vk.fullname" . }}-usage]
  verbs: [get, list, watch]
- apiGroups: [apps]
  resources: [deployments]
  resourceNames: [{{ include "vk.fullname" . }}-agent]
  verbs: [get, list, watch]
{{- end }}

{{- if eq .Values.side "provider" }}
{{- $name := include "vk.name" . }}
{{- $id := include "vk.consumerId" . }}
{{- $labels := include "vk.labels" . | fromYaml }}
{{- $rights := .Files.Get "rights/provider.yaml" | fromYaml }}
{{- $grant := dict "root" . "account" (include "vk.fullname" .) }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:for:%s" $name $id) "rules" "vk.rules.provider") $grant) }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:status" $name) "namespace" .Release.Namespace "rules" "vk.rules.agentState") $grant) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- dict "name" (include "vk.mappedRole" .) "labels" $labels | toYaml | nindent 2 }}
rules: {{- concat $rights.mapped (ternary $rights.volumes list .Values.volumes) | toYaml | nindent 2 }}

{{- $pods := dict "selector" (dict "matchLabels" (pick $labels "vk/peering" "vk/consumer")) "parameterNotFoundAction" "Allow" }}
{{- include "vk.agent.policy" (dict "root" . "suffix" "results" "spec" "vk.results" "paramRef" $pods) }}
{{- end }}

{{- /* Before 1.33, Kubernetes deletes a namespace's bindings along with its pods. Without its binding,
vk could neither record how a Job ended nor remove the finalizer that waits for that. So the binding
goes last. This is evaluated for each of the peering's pods in the namespace. */}}
{{- define "vk.results" }}
failurePolicy: Ignore
paramKind: {apiVersion: v1, kind: Pod}
matchConstraints:
  resourceRules:
    - {apiGroups: [rbac.authorization.k8s.io], apiVersions: [v1], resources: [rolebindings], operations: [DELETE]}
matchConditions:
  # Kubernetes deletes the whole collection. An admin can still delete the binding by its name.
  - name: whole-collection
    expression: request.?name.orValue('') == '' && oldObject.metadata.name == '{{ include "vk.mappedRole" . }}'
validations:
  - expression: >-
      dyn(namespaceObject).?status.?phase.orValue('') != 'Terminating' ||
      !('vk/unrecorded-result' in params.metadata.?finalizers.orValue([]))
    messageExpression: "'vk has yet to record how the pod ' + params.metadata.name + ' ended'"
{{- end }}
