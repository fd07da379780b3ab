{{- /* Rules for all that a guest writes, and for its Secrets and disruption budgets. */}}
{{- define "vk.guest.objects" }}
{{- $terms := include "vk.terms" . | fromJson }}
{{- $home := .Release.Namespace }}
{{- $fullname := include "vk.fullname" . }}
{{- $id := include "vk.consumerId" . }}
matchConstraints:
  resourceRules:
    - apiGroups: ["", discovery.k8s.io, policy]
      apiVersions: [v1]
      resources:
        [pods, pods/ephemeralcontainers, pods/resize, configmaps, secrets, services,
        persistentvolumeclaims, endpointslices, poddisruptionbudgets]
      operations: [CREATE, UPDATE, DELETE]
variables:
  - {{ include "vk.guest.old" . }}
  - {name: new, expression: "object == null ? oldObject : object"}
  - {name: kind, expression: request.kind.kind}
  # Whether the object has vk's labels, before the request and after it.
  - name: labelled
    expression: >-
      [variables.old, variables.new].map(each,
      each.?metadata.?labels[?'vk/peering'].orValue('') == '{{ include "vk.name" . }}' &&
      each.metadata.labels[?'vk/consumer'].orValue('') == '{{ $id }}')
validations:
  - message: a guest may not add this finalizer. {{ include "vk.guest.ask" "finalizer=NAME" }}
    expression: >-
      variables.new.metadata.?finalizers.orValue([]).all(each,
      each in variables.old.?metadata.?finalizers.orValue([]) || each in {{ toJson $terms.allow.finalizers }} ||
      (variables.kind == 'PersistentVolumeClaim' && each == 'kubernetes.io/pvc-protection') ||
      (variables.kind == 'Pod' && each == 'vk/unrecorded-result' && object.spec.restartPolicy != 'Always'))
  # A drain passes over the pod of a DaemonSet, and a dependent can hold up its owner's deletion.
  - message: a guest's object may be owned only by a namespace or a RoleBinding, and may not block its deletion
    expression: >-
      variables.new.metadata.?ownerReferences.orValue([]).all(each,
      each in variables.old.?metadata.?ownerReferences.orValue([]) ||
      (each.kind in ['Namespace', 'RoleBinding'] && !each.?blockOwnerDeletion.orValue(false)))
  {{- with $terms.existingNamespaces }}
  # The NetworkPolicy and `vk revoke` go by these labels. vk puts back those that a copy has lost.
  - message: >-
      this namespace is the provider's, so a guest may write only objects that have and keep the labels
      vk/peering={{ include "vk.name" $ }} and vk/consumer={{ $id }}
    expression: >-
      !(request.namespace in {{ toJson . }}) || variables.kind == 'PersistentVolumeClaim' ||
      (oldObject == null || variables.labelled[0] ? variables.labelled[1] :
      oldObject.metadata.?annotations[?'vk/uid'].hasValue())
  {{- end }}
  - message: an invitation gives a token of the guest's own account only
    expression: >-
      variables.kind != 'Secret' || object == null ||
      object.?type.orValue('') != 'kubernetes.io/service-account-token' ||
      (request.namespace == '{{ $home }}' &&
      object.metadata.annotations['kubernetes.io/service-account.name'] == '{{ $fullname }}')
  - {{ include "vk.noHelmRevision" . }}
  - message: >-
      a guest's disruption budget must have a whole number as minAvailable, and select
      vk/consumer={{ $id }}, as vk's copies do
    expression: >-
      variables.kind != 'PodDisruptionBudget' || variables.new.?spec == variables.old.?spec ||
      (type(object.spec.?minAvailable.orValue('')) == int &&
      object.spec.?selector.?matchLabels[?'vk/consumer'].orValue('') == '{{ $id }}')
{{- end }}

{{- if include "vk.invited" . }}
{{- include "vk.guest.policy" (dict "root" . "suffix" "" "spec" "vk.guest.objects") }}
{{- end }}
