{{- /* The admission webhook of `place` and `podIps`. vk's own pods serve it, and make its certificate. */}}
{{- define "vk.rules.webhook.certificate" }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "vk.fullname" . }}-webhook]
  verbs: [get, list, watch, create, patch]
{{- end }}

{{- define "vk.rules.webhook.caBundle" }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "vk.fullname" . }}]
  verbs: [list, watch, patch]
{{- end }}

{{- $namespaces := include "vk.namespaces" . | fromJson }}
{{- $modes := dict }}
{{- range $namespace, $mode := .Values.place }}
{{- if not (hasKey $namespaces $namespace) }}
{{- fail (printf "place names %s, which is not offloaded. Add it to offload, or take it out." $namespace) }}
{{- end }}
{{- if ne $mode "manual" }}
{{- if eq $namespace "kube-system" }}
{{- fail "place cannot take kube-system, whose pods keep the cluster running. Take it out." }}
{{- end }}
{{- $_ := set $modes $mode (append (get $modes $mode | default list) $namespace) }}
{{- end }}
{{- end }}
{{- /* Each mode has a webhook for the namespaces that `place` names, and one for the labelled ones. */}}
{{- $hooks := list }}
{{- $byName := dict "key" "kubernetes.io/metadata.name" }}
{{- range $mode, $selected := $modes }}
{{- $hooks = append $hooks (dict "mode" $mode "select" (list (merge (dict "operator" "In" "values" $selected) $byName))) }}
{{- end }}
{{- range ternary list (list "always" "overflow") (empty .Values.dynamicNamespaces) }}
{{- $label := dict "key" (printf "offload.vk/%s" (include "vk.name" $)) "operator" "In" "values" (list .) }}
{{- $others := concat (list $.Release.Namespace) ($modes.always | default list) ($modes.overflow | default list) }}
{{- $select := list $label (merge (dict "operator" "NotIn" "values" $others) $byName) (dict "key" "vk/peering" "operator" "DoesNotExist") }}
{{- $hooks = append $hooks (dict "mode" . "select" $select "byLabel" true) }}
{{- end }}
{{- if eq .Values.side "consumer" }}
{{- $name := include "vk.name" . }}
{{- $account := include "vk.fullname" . }}
{{- $fullname := printf "%s-webhook" $account }}
{{- $home := .Release.Namespace }}
{{- $labels := include "vk.labels" . | fromYaml }}
{{- /* These do nothing without `place`, and are there so that the policy is in force before it. */}}
{{- $grant := dict "root" . "name" (printf "vk:%s:webhook" $name) "account" $account }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.webhook.certificate" "namespace" $home) $grant) }}
{{- include "vk.grant" (merge (dict "rules" "vk.rules.webhook.caBundle") $grant) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- dict "name" $fullname "labels" $labels | toYaml | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations]
        operations: [UPDATE]
  matchConditions:
    - name: vk
      expression: request.userInfo.username == 'system:serviceaccount:{{ $home }}:{{ $account }}'
  variables: # dyn() lets CEL list their fields.
    - {name: now, expression: dyn(object)}
    - {name: before, expression: dyn(oldObject)}
  validations:
    - message: vk may change only the caBundle of its webhooks
      expression: >-
        size(variables.now.webhooks) == size(variables.before.webhooks) &&
        variables.now.webhooks.all(new, variables.before.webhooks.exists(old,
        size(new) == size(old) && !has(new.clientConfig.url) &&
        new.clientConfig.service == old.clientConfig.service &&
        new.all(field, field == 'clientConfig' || (field in old && new[field] == old[field]))))
    - message: vk may not change the metadata of its webhook configuration
      expression: >-
        [variables.now.metadata, variables.before.metadata].all(each, each.all(field,
        field in ['generation', 'managedFields'] ||
        (field in variables.now.metadata && field in variables.before.metadata &&
        variables.now.metadata[field] == variables.before.metadata[field])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- dict "name" $fullname "labels" $labels | toYaml | nindent 2 }}
spec:
  policyName: {{ $fullname }}
  validationActions: [Deny]
{{- if or $hooks .Values.podIps }}
---
apiVersion: v1
kind: Service
metadata: {{- dict "name" $fullname "namespace" $home "labels" $labels | toYaml | nindent 2 }}
spec:
  selector: {{- include "vk.selector" . | nindent 4 }}
  ports:
    # A managed control plane is often let through to the kubelet's port of a pod, and to no other.
    - {name: https, port: 443, targetPort: kubelet}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{- dict "name" $account "labels" $labels | toYaml | nindent 2 }}
webhooks:
{{- if .Values.podIps }}
  # See vk/webhook/endpoints.py. Kubernetes' controllers and the gateways write correct addresses.
  - name: endpoints.{{ $name }}.vk
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 2
    failurePolicy: Ignore
    clientConfig:
      service: {namespace: {{ quote $home }}, name: {{ $fullname }}, path: /endpoints}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [endpoints], operations: [CREATE, UPDATE]}
      - {apiGroups: [discovery.k8s.io], apiVersions: [v1], resources: [endpointslices], operations: [CREATE, UPDATE]}
    namespaceSelector: {}
    objectSelector:
      matchExpressions:
        - {key: endpointslice.kubernetes.io/managed-by, operator: NotIn, values: [gateway.vk]}
    matchConditions:
      - name: not-by-kubernetes
        expression: "!request.userInfo.username.matches('^system:(kube-|apiserver|serviceaccount:kube-system:)')"
      - name: may-name-an-offloaded-pod
        expression: >-
          (request.kind.kind == 'Endpoints'
          ? object.?subsets.orValue([]).map(each, each.?addresses.orValue([]) + each.?notReadyAddresses.orValue([]))
          : [object.?endpoints.orValue(null) == null ? [] : object.endpoints])
          .exists(entries, entries.exists(entry, has(entry.nodeName) ? entry.nodeName == '{{ $name }}' : has(entry.targetRef)))
{{- end }}
{{- range $hook := $hooks }}
{{- $mode := $hook.mode }}
{{- $paths := ternary (list $mode "claims") (list $mode) (and (eq $mode "always") $.Values.volumes) }}
{{- range $path := $paths }}
  - name: {{ if $hook.byLabel }}labelled-{{ end }}{{ $path }}.{{ $name }}.vk
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 5
    reinvocationPolicy: IfNeeded # A later webhook may add what the provider would refuse.
    # Without the webhook, a pod of `overflow` can start on a real node, and one of `always` must not.
    failurePolicy: {{ ternary "Fail" "Ignore" (eq $mode "always") }}
    clientConfig: # vk adds the caBundle.
      service: {namespace: {{ quote $home }}, name: {{ $fullname }}, path: /{{ $path }}}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [{{ ternary "persistentvolumeclaims" "pods" (eq $path "claims") }}]
        operations: [CREATE]
    namespaceSelector:
      matchExpressions: {{ toJson $hook.select }}
    objectSelector:
      matchExpressions:
        - {key: vk/place, operator: NotIn, values: [manual]}
    matchConditions:
      {{- if eq $path "claims" }}
      # The default class has been filled in by now. Only managedFields tell what the author wrote.
      - name: names-no-class
        expression: >-
          !has(object.spec.storageClassName) || (has(object.metadata.managedFields) &&
          !object.metadata.managedFields.exists(each,
          each.?fieldsV1[?'f:spec'][?'f:storageClassName'].hasValue()))
      - name: chooses-no-storage
        expression: >-
          !['volumeName', 'selector', 'dataSource', 'dataSourceRef'].exists(field, field in object.spec) &&
          !object.metadata.?annotations[?'volume.beta.kubernetes.io/storage-class'].hasValue()
      # An ephemeral volume gets its class with its pod, if that goes to the node.
      - name: not-of-a-pod
        expression: "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'Pod')"
      {{- else }}
      - name: has-no-node
        expression: "!has(object.spec.nodeName)"
      - name: not-of-a-daemon-set
        expression: >-
          !has(object.metadata.ownerReferences) ||
          !object.metadata.ownerReferences.exists(owner, owner.kind == 'DaemonSet')
      {{- end }}
      {{- if $hook.byLabel }}
      # As in vk/peering/dynamic.py. Another peering's release may be in any namespace.
      - name: not-of-the-system-or-vk
        expression: >-
          !request.namespace.matches('^(kube|openshift|cattle|vk)(-|$)') &&
          object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'vk'
      {{- end }}
      # This configuration outlives the release's namespace. The Role that gives this right does not.
      - name: vk-is-installed
        expression: >-
          authorizer.serviceAccount('{{ $home }}', '{{ $account }}').group('').resource('secrets')
          .namespace('{{ $home }}').name('{{ $fullname }}').check('patch').allowed()
{{- end }}
{{- end }}
{{- end }}
{{- end }}
