{{- /* A test holds these objects equal to vk/install/volume_setup.py, which gives the reasons. */}}
{{- define "vk.rules.claims" }}
- apiGroups: [""]
  resources: [persistentvolumeclaims/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}

{{- if and (get (.Values.remote | default dict) "storageClass") (not .Values.volumes) }}
{{- fail "remote.storageClass has no use without volumes: true. Set that, or leave it out." }}
{{- end }}
{{- if and .Values.volumes (eq .Values.side "consumer") }}
{{- $name := include "vk.name" . }}
{{- $driver := printf "%s.vk" $name }}
{{- $namespaces := include "vk.namespaces" . | fromJson | keys | sortAlpha }}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote $name }}
  labels: {{- include "vk.labels" . | nindent 4 }}
provisioner: {{ quote $driver }}
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
allowedTopologies:
  - matchLabelExpressions:
      - {key: vk/virtual-node, values: [{{ quote $name }}]}
{{- range $namespaces }}
{{- include "vk.grant" (dict "root" $ "name" (printf "vk:%s:volumes" $name) "namespace" . "user" (printf "system:node:%s" $name) "rules" "vk.rules.claims") }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vk-{{ $name }}-volumes
  labels: {{- include "vk.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumes]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: node
      expression: request.userInfo.username == 'system:node:{{ $name }}'
  variables:
    - name: all
      expression: "[object, oldObject].filter(v, v != null)"
  validations:
    - message: vk may write only volumes of the CSI driver {{ $driver }}
      expression: variables.all.all(v, has(v.spec.csi) && v.spec.csi.driver == '{{ $driver }}')
    - message: vk may not name a Secret in a volume
      expression: >-
        request.operation != 'CREATE' || !has(object.spec.csi) ||
        object.spec.csi.all(field, !field.endsWith('SecretRef'))
    - message: vk may not hand a volume to another provisioner
      expression: >-
        object == null || !has(object.metadata.annotations) ||
        ['pv.kubernetes.io/provisioned-by', 'pv.kubernetes.io/migrated-to'].all(key,
        !(key in object.metadata.annotations) || object.metadata.annotations[key] == '{{ $driver }}')
    - message: vk may make a volume only for a claim in an offloaded namespace
      expression: >-
        request.operation != 'CREATE' || (has(object.spec.claimRef) &&
        object.spec.claimRef.namespace in {{ toJson $namespaces }})
    - message: vk may change only the capacity in a volume's spec
      expression: >-
        request.operation != 'UPDATE' || (size(object.spec) == size(oldObject.spec) &&
        object.spec.all(field, field == 'capacity' || (field in oldObject.spec &&
        object.spec[field] == oldObject.spec[field])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vk-{{ $name }}-volumes
  labels: {{- include "vk.labels" . | nindent 4 }}
spec:
  policyName: vk-{{ $name }}-volumes
  validationActions: [Deny]
{{- end }}
