{{/* Not empty in the provider's release of a guest. */}}
{{- define "vk.invited" -}}
{{- if and .Values.invitation.enabled (eq .Values.side "provider") -}}
{{- if gt (len .Values.offload) 500 -}}
{{- fail "offload may name 500 namespaces for a guest. Divide them between several guests." -}}
{{- end -}}
yes
{{- end -}}
{{- end -}}

{{/* A JSON list of the guest's mapped namespaces. */}}
{{- define "vk.guest.namespaces" -}}
{{- include "vk.namespaces" . | fromJson | values | sortAlpha | toJson -}}
{{- end -}}

{{/* A JSON list of the ranges that are closed on every port: the provider's own, those of
denyEgress, and the special ones, where clouds keep their metadata services. */}}
{{- define "vk.guest.closedRanges" -}}
{{- $special := list "0.0.0.0/8" "127.0.0.0/8" "169.254.0.0/16" "192.0.0.0/24" "224.0.0.0/3" -}}
{{- $alibabaAndAzure := list "100.100.100.200/32" "168.63.129.16/32" -}}
{{- /* ::/3 holds the forms that stand for an IPv4 address, and 2002::/16 is 6to4. */ -}}
{{- $special6 := list "::/3" "2002::/16" "fe00::/7" "fd00:ec2::/32" "fd20:ce::254/128" -}}
{{- $terms := .Values.invitation -}}
{{- concat $special $alibabaAndAzure $special6 $terms.provider.ranges $terms.denyEgress | uniq | toJson -}}
{{- end -}}

{{/* A JSON list of every range that is not the internet. */}}
{{- define "vk.guest.notInternet" -}}
{{- $private := list "10.0.0.0/8" "100.64.0.0/10" "172.16.0.0/12" "192.168.0.0/16" "198.18.0.0/15" "fc00::/7" -}}
{{- concat $private (include "vk.guest.closedRanges" . | fromJsonArray) | uniq | toJson -}}
{{- end -}}

{{/* An admission policy on what the guest writes, and its bindings.

Takes root, spec (a template) and suffix, and perhaps paramRef. The template may continue the list
of matchConditions in its first lines. */}}
{{- define "vk.guest.policy" -}}
{{- $home := .root.Release.Namespace }}
{{- $name := printf "%s%s" $home .suffix }}
{{- $labels := include "vk.labels" .root | fromYaml }}
{{- $mapped := include "vk.guest.namespaces" .root | fromJsonArray }}
{{- $podAccounts := list }}
{{- range $mapped }}
{{- $podAccounts = append $podAccounts (printf "system:serviceaccount:%s:default" .) }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- dict "name" $name "labels" $labels | toYaml | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConditions:
    # The guest also holds the token of the account that its pods run as.
    - name: guest
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:{{ $home }}:') ||
        request.userInfo.username in {{ toJson $podAccounts }}
  {{- include .spec .root | replace "\n" "\n  " }}
{{- /* Helm writes rights before policies. The label covers a new namespace in between. */}}
{{- $id := list .root.Values.consumerId }}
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
