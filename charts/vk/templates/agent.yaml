{{- /* The agent and its rights. agent-guard.yaml narrows those. */}}

{{- /* The value of the label vk/probe, as in vk/agent/pod_security.py. */}}
{{- define "vk.agent.probeId" -}}
{{ printf "%s %s" (include "vk.name" .) (include "vk.consumerId" .) | sha256sum | trunc 16 }}
{{- end }}

{{- /* A JSON list of the empty namespaces in which the agent finds the default Pod Security level. */}}
{{- define "vk.agent.probes" -}}
{{- $names := list }}
{{- range until 4 }}{{ $names = append $names (printf "vk-probe-%s-%d" (include "vk.agent.probeId" $) .) }}{{ end }}
{{- toJson $names }}
{{- end }}

{{- /* The ClusterRole that the agent binds to itself where vk asks for NetworkPolicies. */}}
{{- define "vk.agent.policiesRole" -}}
vk:{{ include "vk.name" . }}:mapped:policies:for:{{ include "vk.consumerId" . }}
{{- end }}

{{- /* The ConfigMap in which vk asks for them, as in vk/policies/requests.py. */}}
{{- define "vk.agent.policiesRequest" -}}
{{ regexReplaceAll "-+$" (printf "vk.policies.%s.id%s" (include "vk.name" .) (include "vk.consumerId" .)) "" }}
{{- end }}

{{- define "vk.rules.agent" }}
{{- $name := include "vk.name" . }}
{{- $id := include "vk.consumerId" . }}
{{- $roles := list (include "vk.mappedRole" .) (printf "vk:%s:mapped:gateway:for:%s" $name $id) (include "vk.agent.policiesRole" .) }}
{{- $onLimits := concat (list "list" "watch" "delete") (ternary (list "get" "create" "patch" "update") list .Values.invitation.enabled) }}
# To add up what other tenants request, and to see which namespaces have a quota.
- apiGroups: [""]
  resources: [pods, resourcequotas]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get, list, watch, create]
{{- with include "vk.mapped" . | fromJsonArray }}
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: {{ toJson . }}
  verbs: [patch]
{{- end }}
{{- if not .Values.podSecurity }}
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: {{ include "vk.agent.probes" . }}
  verbs: [delete]
- apiGroups: [""]
  resources: [pods]
  resourceNames: [vk-probe]
  verbs: [create, patch]
{{- end }}
- apiGroups: [""]
  resources: [resourcequotas, limitranges]
  resourceNames: [vk-{{ $name }}]
  verbs: {{ toJson $onLimits }}
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  resourceNames: [vk-{{ $name }}]
  verbs: {{ toJson $onLimits }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "vk.agent.policiesRequest" . }}]
  verbs: [list, watch]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: {{ toJson $roles }}
  verbs: [get, bind]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  resourceNames: {{ toJson $roles }}
  verbs: [list, watch, create, patch, delete]
# Earlier releases made these in their place.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [rolebindings]
  resourceNames: ["vk:{{ $name }}:for:{{ $id }}", "vk:{{ $name }}:gateway:for:{{ $id }}"]
  verbs: [list, delete]
{{- end }}

{{- define "vk.rules.agentReports" }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "vk.fullname" . }}-status, {{ include "vk.fullname" . }}-usage]
  verbs: [list, watch, create, patch]
{{- end }}

{{- if eq .Values.side "provider" }}
{{- $name := include "vk.name" . }}
{{- $agent := dict "Values" .Values "Release" .Release "component" "agent" }}
{{- $metadata := set (include "vk.metadata" . | fromYaml) "name" (printf "vk-%s-agent" $name) }}
{{- $grant := dict "root" . "account" $metadata.name }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
automountServiceAccountToken: false
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:agent:for:%s" $name (include "vk.consumerId" .)) "rules" "vk.rules.agent") $grant) }}
{{- include "vk.grant" (merge (dict "name" (printf "vk:%s:agent" $name) "namespace" .Release.Namespace "rules" "vk.rules.agentReports") $grant) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- dict "name" (include "vk.agent.policiesRole" .) "labels" $metadata.labels | toYaml | nindent 2 }}
rules:
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, create, update, delete]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "vk.agent.policiesRequest" . }}]
    verbs: [get, create, patch]
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  revisionHistoryLimit: 3
  {{- if include "vk.dials" . }}
  # It carries vk's requests, so one must always run.
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  # Pods run while it is away, and only one may keep the join Secret.
  replicas: 1
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "vk.selector" $agent | nindent 6 }}
  template:
    metadata: {{- include "vk.podMetadata" $agent | nindent 6 }}
    spec:
      {{- include "vk.pod" $agent | nindent 6 }}
      serviceAccountName: {{ $metadata.name }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      containers:
        - {{- include "vk.container" $agent | nindent 10 }}
          args: [agent, {{ quote $name }}]
          ports:
            - {name: metrics, containerPort: 9090}
          {{- include "vk.probes" $agent | nindent 10 }}
{{- if include "vk.dials" . }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "vk.selector" $agent | nindent 6 }}
{{- end }}
{{- end }}
