{{/* Not empty in the provider's release of a guest. */}}
{{- define "vk.invited" -}}
{{- if and .Values.invitation.enabled (eq .Values.side "provider") }}yes{{ end -}}
{{- end -}}

{{/* The values under `invitation` as JSON. `helm upgrade --reuse-values` leaves out those that the
earlier chart lacked, so the ones that the policies use get their defaults here. */}}
{{- define "vk.terms" -}}
{{- $allow := dict "gracePeriodSeconds" 3600 -}}
{{- range list "tolerations" "priorityClasses" "runtimeClasses" "schedulers" "finalizers" "storageClasses" "volumes" "egress" -}}
{{- $_ := set $allow . list -}}
{{- end -}}
{{- $provider := dict "ranges" list "dns" list "defaultStorageClasses" list -}}
{{- $defaults := dict "existingNamespaces" list "denyEgress" list "allow" $allow "provider" $provider -}}
{{- mergeOverwrite $defaults (omit .Values.invitation "quota" "namespaceQuota") | toJson -}}
{{- end -}}

{{/* An admission policy on what the guest writes, and its bindings.

Takes root, spec (a template) and suffix, and perhaps paramRef. The template may continue the list
of matchConditions in its first lines. */}}
{{- define "vk.guest.policy" -}}
{{- $home := .root.Release.Namespace }}
{{- $name := printf "%s%s" $home .suffix }}
{{- $fullname := include "vk.fullname" .root }}
{{- $labels := include "vk.labels" .root | fromYaml }}
{{- $mapped := include "vk.mapped" .root | fromJsonArray }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- dict "name" $name "labels" $labels | toYaml | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConditions:
    # The guest also holds the token of the account that its pods run as. The agent and the
    # upgrade's hook are the provider's own programs.
    - name: guest
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:') &&
        [request.userInfo.username.split(':')].all(user, user[2] == '{{ $home }}' ?
        !(user[3] in ['{{ $fullname }}-agent', '{{ $fullname }}.handover']) :
        user[3] == 'default' && {{ include "vk.mappedName" (dict "root" .root "name" "user[2]") }})
  {{- include .spec .root | replace "\n" "\n  " }}
{{- /* The label covers the namespaces that vk has made, and the names cover any other. */}}
{{- $id := list (include "vk.consumerId" .root) }}
{{- $labelled := list (dict "key" "vk/consumer" "operator" "In" "values" $id) }}
{{- $named := list (dict "key" "vk/consumer" "operator" "NotIn" "values" $id) (dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" (append $mapped $home)) }}
{{- range $binding, $expressions := dict $name $labelled (printf "%s.named" $name) $named }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- dict "name" $binding "labels" $labels | toYaml | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  matchResources:
    namespaceSelector: {matchExpressions: {{ toJson $expressions }}}
  {{- with $.paramRef }}
  paramRef: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* The end of a refusal that the terms can lift. Takes the argument of --allow. */}}
{{- define "vk.guest.ask" -}}
The provider's admin can allow it with `vk invite --allow {{ . }}`
{{- end -}}

{{/* The variable `old`: the object before this request, or an empty one. */}}
{{- define "vk.guest.old" -}}
{name: old, expression: "oldObject == null ? dyn({}) : oldObject"}
{{- end -}}
