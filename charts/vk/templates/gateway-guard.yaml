{{- /* Lets the consumer's gateway write the NetworkPolicies of vk/gateway/policies.py, and no others. */}}
{{- define "vk.rules.gateway.allowances" }}
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [create, patch, delete]
# This binding owns them, so they go when it does.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterrolebindings]
  resourceNames: ["{{ include "vk.gateway.role" . }}:policies"]
  verbs: [get]
{{- end }}

{{- /* vk deletes one that has outlived its policy while no gateway runs. See vk/reflect/allowances.py. */}}
{{- define "vk.rules.gateway.strays" }}
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [delete]
{{- end }}

{{- define "vk.gateway.allowances" }}
{{- $name := include "vk.name" . }}
{{- $served := include "vk.namespaces" . | fromJson | keys }}
{{- range .Values.expose }}{{ $served = append $served (splitList "/" . | first) }}{{ end }}
failurePolicy: Fail
matchConditions:
  - name: gateway
    expression: >-
      request.userInfo.username in ['system:serviceaccount:{{ .Release.Namespace }}:vk-{{ $name }}-gateway', 'system:node:{{ $name }}']
matchConstraints:
  resourceRules:
    - {apiGroups: [networking.k8s.io], apiVersions: [v1], resources: [networkpolicies], operations: [CREATE, UPDATE, DELETE]}
variables:
  - {name: ingress, expression: "object == null ? [] : object.spec.?ingress.orValue([])"}
  - {name: egress, expression: "object == null ? [] : object.spec.?egress.orValue([])"}
  - name: peers
    expression: >-
      variables.ingress.map(rule, rule.?from.orValue([])) + variables.egress.map(rule, rule.?to.orValue([]))
validations:
  - message: the gateway may write only its own NetworkPolicies, and with no finalizer
    expression: >-
      (object == null ? oldObject : object).metadata.name.startsWith('vk-{{ $name }}-gateway.') &&
      (object == null || !has(object.metadata.finalizers))
  - message: the gateway's NetworkPolicy may allow nothing but the gateway's own pods{{ if .Values.podIps }}, or egress to blocks of pod IPs{{ end }}
    expression: >-
      object == null || (size(variables.peers) == 1 && size(variables.peers[0]) == 1 && variables.peers[0].all(peer,
      peer.?podSelector.?matchLabels[?'vk/gateway'].orValue('') == '{{ $name }}' &&
      peer.?namespaceSelector.?matchLabels[?'kubernetes.io/metadata.name'].orValue('') == '{{ .Release.Namespace }}'))
      {{- if .Values.podIps }} ||
      (size(variables.peers) == 1 && size(variables.ingress) == 0 && size(variables.peers[0]) in [1, 2, 3, 4, 5, 6, 7, 8] &&
      variables.peers[0].all(peer, peer.?ipBlock.?cidr.orValue('').matches(
      '^((10|250)[.][0-9]+|100[.](6[4-9]|[7-9][0-9]|1[01][0-9]|12[0-7])|172[.](1[6-9]|2[0-9]|3[01])|192[.]168)[.]0[.]0/16$')))
      {{- end }}
  - message: the gateway may admit itself only in an offloaded or exposed namespace
    expression: >-
      object == null || !('Ingress' in object.spec.policyTypes) ||
      request.namespace in {{ $served | uniq | sortAlpha | toJson }}
      {{- if .Values.dynamicNamespaces }} ||
      dyn(namespaceObject).metadata.?labels[?'offload.vk/{{ $name }}'].orValue('') in ['manual', 'overflow', 'always']
      {{- end }}
{{- end }}

{{- /* Holds the provider's gateway to what vk/gateway/readiness.py does. RBAC cannot name its pods. */}}
{{- define "vk.gateway.readiness" }}
{{- $name := include "vk.name" . }}
failurePolicy: Fail
matchConditions:
  - name: gateway
    expression: >-
      request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:vk-{{ $name }}-gateway'
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods/status], operations: [UPDATE]}
variables:
  - {name: old, expression: dyn(oldObject)}
  - {name: new, expression: dyn(object)}
validations:
  - message: the gateway may change the status only of its own replicas
    expression: oldObject.metadata.?labels[?'vk/gateway'].orValue('') == '{{ $name }}'
  - message: the gateway may change nothing of a replica but its Ready condition
    expression: >-
      [variables.old, variables.new].all(pod,
      pod.metadata.all(key, key == 'managedFields' || variables.old.metadata[?key] == variables.new.metadata[?key]) &&
      pod.status.all(key, key == 'conditions' || variables.old.status[?key] == variables.new.status[?key]) &&
      pod.status.?conditions.orValue([]).all(each, each.type == 'Ready' ||
      (each in variables.old.status.conditions && each in variables.new.status.conditions)))
{{- end }}

{{- if and .Values.network (eq .Values.side "provider") }}
{{- include "vk.agent.policy" (dict "root" . "suffix" "gateway-readiness" "spec" "vk.gateway.readiness") }}
{{- end }}

{{- if and .Values.network (eq .Values.side "consumer") (not .Values.routedPodNetwork) }}
{{- $account := printf "%s-gateway" (include "vk.fullname" .) }}
{{- include "vk.grant" (dict "root" . "name" (printf "%s:policies" (include "vk.gateway.role" .)) "account" $account "rules" "vk.rules.gateway.allowances") }}
{{- include "vk.grant" (dict "root" . "name" (printf "%s:strays" (include "vk.gateway.role" .)) "user" (printf "system:node:%s" (include "vk.name" .)) "rules" "vk.rules.gateway.strays") }}
{{- include "vk.agent.policy" (dict "root" . "suffix" "gateway-allowances" "spec" "vk.gateway.allowances") }}
{{- end }}
