{{- /* Refuses a guest's writes and streams outside the namespaces of its terms.

The other policies select namespaces of the provider's own by name, and the agent writes the
RoleBindings at its own pace. So a guest could be bound where no policy holds it: in a namespace
that leaves the terms while the agent is away, or that joins them in an upgrade that stops halfway.
Helm writes bindings in the order of their files' names, so this one opens a namespace last. */}}
{{- if include "vk.invited" . }}
{{- $home := .Release.Namespace }}
{{- $metadata := dict "name" (printf "%s.unmapped" $home) "labels" (include "vk.labels" . | fromYaml) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["", discovery.k8s.io, policy]
        apiVersions: [v1]
        resources:
          [pods, pods/exec, pods/attach, pods/portforward, pods/ephemeralcontainers, pods/resize,
          configmaps, secrets, services, persistentvolumeclaims, endpointslices, poddisruptionbudgets]
        operations: ["*"]
  matchConditions:
    - name: guest
      expression: request.userInfo.username == 'system:serviceaccount:{{ $home }}:{{ include "vk.fullname" . }}'
  validations:
    - message: the guest's terms do not include this namespace
      reason: Forbidden
      expression: >-
        {{ include "vk.counterpart" (dict "root" . "namespace" "namespaceObject") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $metadata.name }}
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ append (include "vk.mapped" . | fromJsonArray) $home | toJson }}
{{- end }}
