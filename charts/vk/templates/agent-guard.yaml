{{- /* Admission policies that hold the agent to this peering. vk/agent/rules.py has the same rules. */}}

{{- /* A JSON list of the mapped namespaces. */}}
{{- define "vk.mapped" -}}
{{- include "vk.namespaces" . | fromJson | values | sortAlpha | toJson -}}
{{- end }}

{{- /* A policy and its binding. Takes root, suffix and spec (a template), and perhaps paramRef. */}}
{{- define "vk.agent.policy" }}
{{- $name := printf "%s.%s.%s" .root.Release.Namespace (include "vk.name" .root) .suffix }}
{{- $metadata := dict "name" $name "labels" (include "vk.labels" .root | fromYaml) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- include .spec .root | trim | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
  {{- with .paramRef }}
  paramRef: {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "vk.agent.onlyItsRequests" }}
failurePolicy: Fail
matchConditions:
  - name: agent
    expression: >-
      request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "vk.fullname" . }}-agent'
{{- end }}

{{- /* CEL: whether the labels in the variable of the given name are this peering's. Takes root and labels. */}}
{{- define "vk.agent.labelled" -}}
(variables.{{ .labels }}[?'vk/peering'].orValue('') == '{{ include "vk.name" .root }}' && variables.{{ .labels }}[?'vk/consumer'].orValue('') == '{{ include "vk.consumerId" .root }}')
{{- end }}

{{- /* The variables of the policies that follow. `mapped` is the one place that says which namespaces
the agent may serve. Takes root, in namespace the CEL for that namespace's name, and in object
the CEL for the namespace as it is stored. */}}
{{- define "vk.agent.variables" }}
variables:
  - {name: old, expression: "oldObject == null ? dyn({}) : oldObject"}
  - {name: new, expression: "object == null ? dyn({}) : object"}
  - {name: oldLabels, expression: "variables.old.?metadata.?labels.orValue({})"}
  - {name: newLabels, expression: "variables.new.?metadata.?labels.orValue({})"}
  - name: counterpart
    expression: >-
      {{ include "vk.counterpart" (dict "root" .root "namespace" .object) }}
  - name: mapped
    expression: >-
      variables.counterpart || {{ .namespace }} in {{ include "vk.mapped" .root }}
  - name: shared
    expression: >-
      {{ .namespace }} in {{ toJson (include "vk.terms" .root | fromJson).existingNamespaces }}
  - name: probe
    expression: >-
      {{ .namespace }} in {{ include "vk.agent.probes" .root }}
  - name: addsFinalizer
    expression: >-
      variables.new.?metadata.?finalizers.orValue([]).exists(each,
      !(each in variables.old.?metadata.?finalizers.orValue([])))
{{- end }}

{{- define "vk.agent.namespaces" }}
{{- $name := include "vk.name" . }}
{{- $id := include "vk.consumerId" . }}
{{- $enforce := "pod-security.kubernetes.io/enforce" }}
{{- include "vk.agent.onlyItsRequests" . }}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [CREATE, UPDATE, DELETE]}
{{- include "vk.agent.variables" (dict "root" . "namespace" "(object == null ? oldObject : object).metadata.name" "object" "oldObject == null ? object : oldObject") }}
  - {name: level, expression: "variables.newLabels[?'{{ $enforce }}'].orValue('')"}
  - {name: oldLevel, expression: "variables.oldLabels[?'{{ $enforce }}'].orValue('')"}
validations:
  - message: the agent may delete no namespace but the empty one that it made to probe Pod Security, and counterparts
    expression: >-
      object != null || (variables.probe && 'vk/probe' in variables.oldLabels) ||
      (variables.counterpart && 'vk/created' in variables.oldLabels)
  - message: the agent may write only the namespaces that its release maps, and with this peering's labels
    expression: >-
      object == null || (variables.probe ?
      oldObject == null && !('vk/peering' in variables.newLabels) && !('vk/consumer' in variables.newLabels) :
      variables.mapped && {{ include "vk.agent.labelled" (dict "root" . "labels" "newLabels") }})
  - message: the agent may not create a namespace that the terms name as the provider's own
    expression: request.operation != 'CREATE' || !variables.shared
  - message: the agent may not change a namespace that vk did not make for this peering
    expression: >-
      request.operation != 'UPDATE' || {{ include "vk.agent.labelled" (dict "root" . "labels" "oldLabels") }} ||
      (oldObject.metadata.?annotations[?'vk/made-for'].orValue('') == '{{ $name }}/{{ $id }}' && !variables.shared &&
      variables.oldLabels[?'vk/peering'].orValue('{{ $name }}') == '{{ $name }}' &&
      variables.oldLabels[?'vk/consumer'].orValue('{{ $id }}') == '{{ $id }}')
  - message: the agent may not give a namespace this Pod Security level
    expression: >-
      object == null || variables.probe ||
      {{- with .Values.podSecurity }}
      variables.level == '{{ . }}'
      {{- else }}
      variables.level == 'restricted' || (variables.level == 'baseline' && variables.oldLevel != 'restricted') ||
      (variables.level != '' && variables.level == variables.oldLevel)
      {{- end }}
  # Other labels may come from the provider's own webhooks, which run before this.
  - message: the agent may not create a namespace with an older version of Pod Security
    expression: >-
      request.operation != 'CREATE' || variables.newLabels[?'{{ $enforce }}-version'].orValue('latest') == 'latest'
  # An owner that does not exist would have Kubernetes delete the namespace.
  - message: the agent may change only the peering's own labels and annotations, and the Pod Security level
    expression: >-
      request.operation != 'UPDATE' || (!variables.addsFinalizer &&
      object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
      [variables.oldLabels, variables.newLabels].all(labels, labels.all(key,
      key in ['vk/peering', 'vk/consumer', '{{ $enforce }}'] ||
      variables.oldLabels[?key] == variables.newLabels[?key])) &&
      [oldObject, object].all(each, each.metadata.?annotations.orValue({}).all(key,
      key in ['vk/made-for', 'vk/least-level', 'vk/pod-security'] ||
      oldObject.metadata.?annotations[?key] == object.metadata.?annotations[?key])))
{{- end }}

{{- define "vk.agent.objects" }}
{{- $name := include "vk.name" . }}
{{- $id := include "vk.consumerId" . }}
{{- $accounts := dict (include "vk.mappedRole" .) (printf "vk-%s" $name) (printf "vk:%s:mapped:gateway:for:%s" $name $id) (printf "vk-%s-gateway" $name) (include "vk.agent.policiesRole" .) (printf "vk-%s-agent" $name) (include "vk.contentsRole" .) (printf "vk-%s-agent" $name) }}
{{- include "vk.agent.onlyItsRequests" . }}
matchConstraints:
  resourceRules:
    - apiGroups: ["", networking.k8s.io, rbac.authorization.k8s.io]
      apiVersions: [v1]
      resources: [pods, resourcequotas, limitranges, networkpolicies, rolebindings]
      operations: [CREATE, UPDATE, DELETE]
{{- include "vk.agent.variables" (dict "root" . "namespace" "request.namespace" "object" "namespaceObject") }}
  - {name: kind, expression: request.kind.kind}
  - {name: writes, expression: "object != null && variables.kind != 'Pod'"}
  - {name: namespaceLabels, expression: "dyn(namespaceObject).metadata.?labels.orValue({})"}
  - name: isCopiedPolicy
    expression: >-
      variables.kind == 'NetworkPolicy' && (object == null ? oldObject : object).metadata.name.startsWith('vk-{{ $name }}.')
  - name: accounts
    expression: >-
      {{ toJson $accounts }}
validations:
  - message: the agent may only try a pod as a dry run, in the empty namespace that it made for that
    expression: variables.kind != 'Pod' || (request.?dryRun.orValue(false) && variables.probe)
  - message: the agent may change no right or limit in its release's namespace
    expression: request.namespace != '{{ .Release.Namespace }}'
  - message: the agent may write only in the namespaces that its release maps
    expression: "!variables.writes || variables.mapped"
  - message: this namespace is not one that the peering may use
    expression: >-
      !variables.writes || {{ include "vk.agent.labelled" (dict "root" . "labels" "namespaceLabels") }} ||
      (!('vk/peering' in variables.namespaceLabels) && !('vk/consumer' in variables.namespaceLabels)
      {{- if .Values.invitation.enabled }} && variables.shared &&
      variables.namespaceLabels[?'pod-security.kubernetes.io/enforce'].orValue('') in ['baseline', 'restricted']
      {{- end }})
  - message: what the agent writes must have this peering's labels, and no new finalizer
    expression: >-
      !variables.writes ||
      ({{ include "vk.agent.labelled" (dict "root" . "labels" "newLabels") }} && !variables.addsFinalizer)
  - message: this object is not the peering's
    expression: >-
      oldObject == null || {{ include "vk.agent.labelled" (dict "root" . "labels" "oldLabels") }} ||
      (variables.mapped && !('vk/consumer' in variables.oldLabels && 'vk/peering' in variables.oldLabels))
  - message: the agent may bind only the ClusterRole of the binding's own name, to the account that it is for
    expression: >-
      !variables.writes || variables.kind != 'RoleBinding' ||
      (object.roleRef.kind == 'ClusterRole' && object.roleRef.name == object.metadata.name &&
      object.?subjects.orValue([]).all(each, each.kind == 'ServiceAccount' &&
      each.?namespace.orValue('') == '{{ .Release.Namespace }}' && each.name == variables.accounts[object.metadata.name]))
  - message: the agent may write only NetworkPolicies that have the peering's name
    expression: >-
      variables.kind != 'NetworkPolicy' || variables.isCopiedPolicy ||
      (object == null ? oldObject : object).metadata.name == 'vk-{{ $name }}'
  - message: the agent may let itself list the contents only of a counterpart
    expression: >-
      !variables.writes || object.metadata.name != '{{ include "vk.contentsRole" . }}' || variables.counterpart
  {{- if .Values.invitation.enabled }}
  - message: the agent may not delete the quota or the NetworkPolicy of a guest's mapped namespace
    expression: object != null || !variables.mapped || variables.isCopiedPolicy || variables.kind in ['RoleBinding', 'LimitRange']
  - message: in a namespace of the provider's, the agent's NetworkPolicy may select only the guest's pods
    expression: >-
      !variables.writes || variables.kind != 'NetworkPolicy' || !variables.shared ||
      object.spec.podSelector.?matchLabels[?'vk/consumer'].orValue('') == '{{ $id }}'
  {{- else }}
  - message: the agent's NetworkPolicy may select only the peering's pods
    expression: >-
      !variables.writes || variables.kind != 'NetworkPolicy' ||
      object.spec.podSelector.?matchLabels[?'vk/consumer'].orValue('') == '{{ $id }}'
  {{- end }}
{{- end }}

{{- /* RBAC names the Secrets that the agent may write, but not what they may be. */}}
{{- define "vk.agent.secrets" }}
{{- include "vk.agent.onlyItsRequests" . }}
matchConstraints:
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE, UPDATE]}
variables:
  - {name: account, expression: "'kubernetes.io/service-account.name'"}
validations:
  - {{ include "vk.noHelmRevision" . }}
  # Kubernetes puts a lasting token of the account that this annotation names in such a Secret.
  - message: the agent may not ask for a ServiceAccount's token with a Secret
    expression: >-
      object.?type.orValue('') != 'kubernetes.io/service-account-token' || (oldObject != null &&
      object.metadata.?annotations[?variables.account] == oldObject.metadata.?annotations[?variables.account])
{{- end }}

{{- /* A namespace that vk did not make has no label, and the agent cannot see other bindings. So this
is evaluated for each RoleBinding there, when the agent first arrives. */}}
{{- define "vk.agent.neighbours" }}
{{- include "vk.agent.onlyItsRequests" . }}
paramKind: {apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding}
matchConstraints:
  resourceRules:
    - apiGroups: ["", networking.k8s.io, rbac.authorization.k8s.io]
      apiVersions: [v1]
      resources: [resourcequotas, limitranges, networkpolicies, rolebindings]
      operations: [CREATE]
variables:
  - {name: labels, expression: "params.metadata.?labels.orValue({})"}
validations:
  - message: vk keeps keys in this namespace, which an offloaded pod could mount. Choose another
    expression: >-
      !('vk/peering' in variables.labels || 'vk/hook' in variables.labels) ||
      !params.?subjects.orValue([]).exists(each, each.?namespace.orValue('') == request.namespace)
  - expression: >-
      !('vk/consumer' in variables.labels && 'vk/peering' in variables.labels) ||
      {{ include "vk.agent.labelled" (dict "root" . "labels" "labels") }}
    messageExpression: >-
      'another peering, ' + variables.labels['vk/peering'] +
      ', uses this namespace, and each could read the Secrets of the other. Choose another'
{{- end }}

{{- if eq .Values.side "provider" }}
{{- include "vk.agent.policy" (dict "root" . "suffix" "agent-namespaces" "spec" "vk.agent.namespaces") }}
{{- include "vk.agent.policy" (dict "root" . "suffix" "agent-objects" "spec" "vk.agent.objects") }}
{{- include "vk.agent.policy" (dict "root" . "suffix" "agent-secrets" "spec" "vk.agent.secrets") }}
{{- $everyBinding := dict "selector" (dict) "parameterNotFoundAction" "Allow" }}
{{- include "vk.agent.policy" (dict "root" . "suffix" "agent-neighbours" "spec" "vk.agent.neighbours" "paramRef" $everyBinding) }}
{{- end }}
