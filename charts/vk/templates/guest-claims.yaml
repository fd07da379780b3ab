{{- /* A guest gets new volumes, and of the provider's data only what is offered with vk/shared. */}}

{{- /* CEL: whether the claim in the given variable is one that vk made for the guest.
Takes root and claim. vk's annotation stands in for a label that was taken off. */}}
{{- define "vk.guest.ownsClaim" -}}
(!{{ .claim }}.metadata.?labels[?'vk/shared'].hasValue() && {{ .claim }}.metadata.?labels[?'vk/claim-of'].orValue(
{{- .claim }}.metadata.?annotations[?'vk/uid'].hasValue() ? '{{ include "vk.consumerId" .root }}' : '') == '{{ include "vk.consumerId" .root }}')
{{- end }}

{{- /* As JSON, the classes that the guest's claims may have. */}}
{{- define "vk.guest.storageClasses" -}}
{{- $terms := include "vk.terms" . | fromJson }}
{{- concat $terms.provider.defaultStorageClasses $terms.allow.storageClasses | default list | toJson }}
{{- end }}

{{- define "vk.guest.claims" }}
{{- $terms := include "vk.terms" . | fromJson }}
matchConstraints:
  resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [persistentvolumeclaims]
      operations: [CREATE, UPDATE, DELETE]
variables:
  - {{ include "vk.guest.old" . }}
  - {name: new, expression: "object == null ? oldObject : object"}
validations:
  - message: a guest may change or delete only its own claims, and none that has the label vk/shared
    expression: >-
      oldObject == null || {{ include "vk.guest.ownsClaim" (dict "root" . "claim" "oldObject") }}
  - message: only the provider's admin may label a claim vk/shared
    expression: "!variables.new.metadata.?labels[?'vk/shared'].hasValue()"
  - message: a guest's claim gets a new volume, so it may name no volume, selector, data source or attributes class
    expression: >-
      ['volumeName', 'selector', 'dataSource', 'dataSourceRef', 'volumeAttributesClassName'].all(field,
      dyn(variables.new.spec)[?field] == variables.old.?spec[?field])
  # Some choose a class or a node, and others tell Kubernetes that the claim is bound.
  - message: a guest may not set Kubernetes' own annotations on a claim
    expression: >-
      variables.new.metadata.?annotations.orValue({}).all(key,
      !key.matches('(kubernetes|k8s)[.]io/') || key.startsWith('kubectl.kubernetes.io/') ||
      variables.new.metadata.annotations[?key] == variables.old.?metadata.?annotations[?key])
  - message: >-
      a guest's claim may use only the StorageClass that was the default when it was invited.
      {{ include "vk.guest.ask" "storage-class=NAME" }}
    expression: >-
      (oldObject != null && variables.new.spec.?storageClassName == oldObject.spec.?storageClassName) ||
      variables.new.spec.?storageClassName.orValue('') in {{ include "vk.guest.storageClasses" . }}
  {{- with $terms.existingNamespaces }}
  - message: this namespace is the provider's, so a guest's claim must have a name that ends as vk's do
    expression: >-
      oldObject != null || !(request.namespace in {{ toJson . }}) ||
      object.metadata.name.matches('{{ include "vk.guest.claimSuffix" . }}')
  {{- end }}
{{- end }}

{{- define "vk.guest.claimSuffix" -}}-[0-9a-f]{12}${{- end }}

{{- /* It is evaluated for each claim in the pod's namespace. */}}
{{- define "vk.guest.mounts" }}
  - name: has-claims
    expression: object.spec.?volumes.orValue([]).exists(v, has(v.persistentVolumeClaim))
paramKind: {apiVersion: v1, kind: PersistentVolumeClaim}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
variables:
  - {name: shared, expression: "params.metadata.?labels[?'vk/shared'].orValue('')"}
validations:
  - expression: >-
      variables.shared == 'read-write' || {{ include "vk.guest.ownsClaim" (dict "root" . "claim" "params") }} ||
      object.spec.volumes.all(v, v.?persistentVolumeClaim.?claimName.orValue('') != params.metadata.name ||
      (variables.shared == 'true' && v.persistentVolumeClaim.?readOnly.orValue(false)))
    messageExpression: >-
      'the claim ' + params.metadata.name + (variables.shared == 'true' ?
      ' is shared read-only, so its volume needs persistentVolumeClaim.readOnly' :
      ' is neither one that vk made for the guest nor offered with the label vk/shared')
{{- end }}

{{- if and (include "vk.invited" .) .Values.volumes }}
{{- $terms := include "vk.terms" . | fromJson }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".claims" "spec" "vk.guest.claims") }}
{{- $everyClaim := dict "selector" (dict) "parameterNotFoundAction" "Allow" }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".mounts" "spec" "vk.guest.mounts" "paramRef" $everyClaim) }}
{{- $metadata := dict "name" (printf "%s.volumes" .Release.Namespace) "labels" (include "vk.labels" . | fromYaml) }}
---
# Kubernetes binds a claim to any free volume of its class before it makes a new one. A new volume
# has its claimRef from the start, so only that binding is refused here.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumes], operations: [UPDATE]}
  matchConditions:
    - name: bound-by-kubernetes-for-the-guest
      expression: >-
        !has(oldObject.spec.claimRef) &&
        {{ include "vk.mappedName" (dict "root" . "name" "object.spec.?claimRef.?namespace.orValue('')") }} &&
        object.metadata.?annotations[?'pv.kubernetes.io/bound-by-controller'].hasValue() &&
        (!(object.spec.claimRef.namespace in {{ toJson $terms.existingNamespaces }}) ||
        object.spec.claimRef.name.matches('{{ include "vk.guest.claimSuffix" . }}'))
  variables:
    - name: class
      expression: >-
        object.metadata.annotations[?'volume.beta.kubernetes.io/storage-class'].orValue(
        object.spec.?storageClassName.orValue(''))
  validations:
    - message: >-
        a guest's claim may not take a volume that exists. Reserve the volume with a claimRef, or
        give the guest this class's volumes with `vk invite --allow storage-class=NAME`
      expression: >-
        !(variables.class in {{ toJson $terms.provider.defaultStorageClasses }}) ||
        variables.class in {{ toJson $terms.allow.storageClasses }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $metadata.name }}
  validationActions: [Deny]

{{- /* When the last policy with claims as parameters goes, an API server stops its cache of claims,
and does not start it again for a later one. The next guest's mounts would be judged on old labels.
So vk-claim-cache, which refuses nothing and belongs to no guest, stays: Helm leaves a hook in place.
But it deletes the hook first to make it again, so a twin of this release's stands in meanwhile. */}}
{{- $twin := dict "name" (printf "%s.claim-cache" .Release.Namespace) "labels" $metadata.labels "weight" 0 "delete" "before-hook-creation,hook-succeeded" }}
{{- $lasting := dict "name" "vk-claim-cache" "labels" (dict "app.kubernetes.io/name" "vk") "weight" 2 "delete" "before-hook-creation" }}
{{- range list $twin $lasting }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" .delete }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .name }}
  labels: {{ toJson .labels }}
  annotations: {{ set $hook "helm.sh/hook-weight" (toString .weight) | toJson }}
spec:
  policyName: {{ .name }}
  validationActions: [Audit]
  paramRef: {name: vk-claim-cache, parameterNotFoundAction: Allow}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .name }}
  labels: {{ toJson .labels }}
  annotations: {{ set $hook "helm.sh/hook-weight" (add1 .weight | toString) | toJson }}
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: PersistentVolumeClaim}
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumeclaims]
        resourceNames: [vk-claim-cache]
        operations: [CREATE]
  validations: [{expression: "true"}]
{{- end }}
{{- end }}
