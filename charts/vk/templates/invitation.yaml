{{- /* What `vk invite` adds to the provider's release. vk/install/invite.py explains the accounts. */}}
{{- define "vk.rules.terms" }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "vk.fullname" . }}-invitation]
  verbs: [get]
{{- end }}

{{- define "vk.rules.guest" }}
{{- $fullname := include "vk.fullname" . }}
{{- include "vk.rules.terms" . }}
# A guest that unpeers gives up its account, and with it its token.
- apiGroups: [""]
  resources: [serviceaccounts]
  resourceNames: [{{ $fullname }}]
  verbs: [delete]
{{- if .Values.network }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-link]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $fullname }}-link-token]
  verbs: [get]
{{- end }}
{{- end }}

{{- if and .Values.invitation.enabled (eq .Values.side "provider") }}
{{- $name := include "vk.name" . }}
{{- $fullname := include "vk.fullname" . }}
{{- $home := .Release.Namespace }}
{{- $labels := include "vk.labels" . | fromYaml }}
{{- $namespaces := include "vk.namespaces" . | fromJson }}
{{- $quota := .Values.invitation.quota }}
{{- $own := dict "name" (printf "%s-invitation" $fullname) "namespace" $home "labels" $labels }}
apiVersion: v1
kind: ConfigMap
metadata: {{- toYaml $own | nindent 2 }}
data:
  provider: {{ quote .Values.invitation.providerId }}
  terms: {{ dict "namespaces" $namespaces "network" .Values.network "volumes" .Values.volumes | toJson | quote }}
{{- include "vk.grant" (dict "root" . "name" (printf "vk:%s:guest" $name) "namespace" $home "account" $fullname "rules" "vk.rules.guest") }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $own | nindent 2 }}
automountServiceAccountToken: false
---
# Its binding is not Helm's, as accepting deletes that and no upgrade may bring it back.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $own | nindent 2 }}
rules:
  {{- include "vk.rules.terms" . | trim | nindent 2 }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $fullname }}-token]
    verbs: [get, create, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    resourceNames: [{{ $own.name }}]
    verbs: [delete]
{{- if .Values.network }}
---
# The guest fills in the link's keys.
apiVersion: v1
kind: Secret
metadata: {{- dict "name" (printf "%s-link" $fullname) "namespace" $home "labels" $labels | toYaml | nindent 2 }}
{{- end }}
{{- $defaults := dict }}
{{- range $resource, $amount := dict "cpu" "10m" "memory" "32Mi" "ephemeral-storage" "1Mi" }}
{{- if or (hasKey $quota $resource) (hasKey $quota (printf "requests.%s" $resource)) }}
{{- $_ := set $defaults $resource $amount }}
{{- end }}
{{- end }}
{{- range $namespaces }}
{{- $metadata := dict "name" $fullname "namespace" . "labels" $labels }}
{{- with $quota }}
---
apiVersion: v1
kind: ResourceQuota
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  hard: {{ toJson . }}
{{- end }}
{{- with $defaults }}
---
# Under a quota on requests, a pod that states none would be refused.
apiVersion: v1
kind: LimitRange
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  limits:
    - {type: Container, defaultRequest: {{ toJson . }}}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels: {vk/consumer: {{ quote $.Values.consumerId }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: {{ append (values $namespaces | sortAlpha) $home | toJson }}
{{- end }}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
---
# What RBAC cannot forbid, and vk itself never asks for.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $home }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [services], operations: [CREATE, UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets]
        resourceNames: [{{ $fullname }}-token]
        operations: [CREATE, UPDATE]
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: In
          values: {{ append (values $namespaces | sortAlpha) $home | toJson }}
  matchConditions:
    - name: guest
      expression: request.userInfo.username.startsWith('system:serviceaccount:{{ $home }}:')
  validations:
    - message: a guest's Service may have no external IP, node port or load balancer
      expression: >-
        request.kind.kind != 'Service' ||
        (!has(object.spec.externalIPs) && object.spec.type in ['ClusterIP', 'ExternalName'])
    - message: a guest's pod may have no nodeName and no system priority
      expression: >-
        request.kind.kind != 'Pod' || (!has(object.spec.nodeName) &&
        !(has(object.spec.priorityClassName) && object.spec.priorityClassName.startsWith('system-')))
    {{- if not .Values.volumes }}
    - message: this invitation allows no volume claims
      expression: >-
        request.kind.kind != 'Pod' || !has(object.spec.volumes) ||
        object.spec.volumes.all(v, !has(v.ephemeral) && !has(v.persistentVolumeClaim))
    {{- end }}
    - message: an invitation gives a token of the guest's own account only
      expression: >-
        request.kind.kind != 'Secret' || request.namespace != '{{ $home }}' ||
        object.metadata.annotations['kubernetes.io/service-account.name'] == '{{ $fullname }}'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $home }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  policyName: {{ $home }}
  validationActions: [Deny]
{{- end }}
{{- end }}
