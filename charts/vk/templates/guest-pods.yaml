{{- /* What a guest's pod may ask of the nodes. Host access is for Pod Security to decide.

An update is judged only on what it adds, so that a pod from earlier terms can still be changed. */}}
{{- define "vk.guest.newPods" }}
{{- $allow := (include "vk.terms" . | fromJson).allow }}
{{- $volumes := concat (list "configMap" "downwardAPI" "emptyDir" "hostPath" "image" "persistentVolumeClaim" "projected" "secret") $allow.volumes }}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}
variables:
  - {{ include "vk.guest.old" . }}
  - {name: exists, expression: "oldObject != null"}
  - {name: containers, expression: "object.spec.containers + object.spec.?initContainers.orValue([])"}
  - name: handlers
    expression: >-
      variables.containers.map(c, [c.?livenessProbe, c.?readinessProbe, c.?startupProbe,
      c.?lifecycle.?postStart, c.?lifecycle.?preStop].map(each, each.hasValue(), each.value()))
  - name: refusedVolumes
    expression: >-
      object.spec.?volumes.orValue([]).map(v, v.filter(kind, kind != 'name' && !(kind in {{ toJson $volumes }})))
      .map(kinds, size(kinds) > 0, kinds[0])
  # Kubernetes' own admission plugins add the first three sorts: for a node that has failed, for one
  # that is short of memory (PodTolerationRestriction), and for one with a device.
  - name: refusedTolerations
    expression: >-
      object.spec.?tolerations.orValue([]).filter(t, !(
      (t.?key.orValue('') in ['node.kubernetes.io/not-ready', 'node.kubernetes.io/unreachable'] &&
      t.?effect.orValue('') == 'NoExecute') ||
      (t.?key.orValue('') == 'node.kubernetes.io/memory-pressure' && t.?effect.orValue('') == 'NoSchedule' &&
      object.?status.?qosClass.orValue('BestEffort') != 'BestEffort') ||
      (t.?key.orValue('').contains('/') && !t.key.contains('kubernetes.io/') && t.?effect.orValue('') == 'NoSchedule' &&
      variables.containers.exists(c, c.?resources.?limits[?t.key].orValue('0') != '0')) ||
      t in variables.old.?spec.?tolerations.orValue([]) ||
      (has(t.key) && ['', t.?operator.orValue('Equal') == 'Equal' ? '=' + t.?value.orValue('') : ''].exists(value,
      ['', ':' + t.?effect.orValue('')].exists(effect, t.key + value + effect in {{ toJson $allow.tolerations }})))))
validations:
  - message: a guest's pod may have no nodeName and no system priority
    expression: >-
      variables.exists ||
      (!has(object.spec.nodeName) && !object.spec.?priorityClassName.orValue('').startsWith('system-'))
  {{- if not .Values.volumes }}
  - message: this invitation allows no volume claims
    expression: >-
      variables.exists ||
      object.spec.?volumes.orValue([]).all(v, !has(v.ephemeral) && !has(v.persistentVolumeClaim))
  {{- end }}
  # Kubernetes would make that claim under its own name, past the rules for the guest's.
  - message: a guest's pod may have no ephemeral volume. Make the claim first, as vk does
    expression: variables.exists || object.spec.?volumes.orValue([]).all(v, !has(v.ephemeral))
  - expression: variables.exists || size(variables.refusedVolumes) == 0
    messageExpression: >-
      "a guest's pod may have no " + variables.refusedVolumes[0] + " volume.
      {{ include "vk.guest.ask" "volume=KIND" }}"
  - expression: size(variables.refusedTolerations) == 0
    messageExpression: >-
      "a guest's pod may not tolerate " + variables.refusedTolerations[0].?key.orValue('every taint') + ".
      {{ include "vk.guest.ask" "toleration=KEY" }}"
  # But for vk's own term, which selects the pods of the same namespace that mount the same claim.
  - message: a guest's pod may have no pod affinity or anti-affinity, which steer other tenants' pods
    expression: >-
      variables.exists || (!object.spec.?affinity.?podAntiAffinity.hasValue() &&
      !object.spec.?affinity.?podAffinity.?preferredDuringSchedulingIgnoredDuringExecution.hasValue() &&
      [object.spec.?affinity.?podAffinity.?requiredDuringSchedulingIgnoredDuringExecution.orValue([])].all(terms,
      size(terms) <= 1 && terms.all(term, !has(term.namespaces) && !has(term.namespaceSelector) &&
      !term.?labelSelector.?matchExpressions.hasValue() &&
      size(term.?labelSelector.?matchLabels.orValue({})) == 1 &&
      term.labelSelector.matchLabels.all(key, key.startsWith('vk/mounts-')))))
  - message: a guest's pod may not use this RuntimeClass. {{ include "vk.guest.ask" "runtime-class=NAME" }}
    expression: >-
      variables.exists || !has(object.spec.runtimeClassName) ||
      object.spec.runtimeClassName in {{ toJson $allow.runtimeClasses }}
  - message: a guest's pod may not use this scheduler. {{ include "vk.guest.ask" "scheduler=NAME" }}
    expression: variables.exists || object.spec.schedulerName in {{ append $allow.schedulers "default-scheduler" | toJson }}
  - message: a guest's pod may use no resource claim, and no ServiceAccount but the default one
    expression: >-
      variables.exists ||
      (!has(object.spec.resourceClaims) && object.spec.?serviceAccountName.orValue('default') == 'default')
  - message: a guest's probe or hook may name no host, as the node would connect to it
    expression: >-
      variables.exists || variables.handlers.all(handlers, handlers.all(each,
      !each.?httpGet.?host.hasValue() && !each.?tcpSocket.?host.hasValue()))
  - message: >-
      a guest's pod may have a grace period of at most {{ int $allow.gracePeriodSeconds }} s.
      {{ include "vk.guest.ask" "grace-period=SECONDS" }}
    expression: >-
      variables.exists || (object.spec.terminationGracePeriodSeconds <= {{ int $allow.gracePeriodSeconds }} &&
      variables.handlers.all(handlers, handlers.all(each,
      each.?terminationGracePeriodSeconds.orValue(0) <= {{ int $allow.gracePeriodSeconds }})))
  - message: a guest's pod may not choose its networks or addresses with an annotation
    expression: >-
      ['k8s.v1.cni.cncf.io/networks', 'v1.multus-cni.io/default-network', 'cni.projectcalico.org/ipAddrs',
      'cni.projectcalico.org/ipAddrsNoIpam', 'cni.projectcalico.org/floatingIPs',
      'cni.projectcalico.org/allowedSourcePrefixes'].all(key, !object.metadata.?annotations[?key].hasValue() ||
      object.metadata.annotations[?key] == variables.old.?metadata.?annotations[?key])
{{- end }}

{{- /* An eviction does not shorten the grace period of a pod that is being deleted already. */}}
{{- define "vk.guest.deletedPods" }}
{{- $longest := int (include "vk.terms" . | fromJson).allow.gracePeriodSeconds }}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
validations:
  - message: a guest may delete a pod with a grace period of at most {{ $longest }} s
    expression: >-
      [{{ $longest }}, int(oldObject.spec.terminationGracePeriodSeconds)].exists(longest,
      dyn(request.options).?gracePeriodSeconds.orValue(0) <= longest)
{{- end }}

{{- /* It is evaluated for each PriorityClass, since Kubernetes gives pods whichever is the default. */}}
{{- define "vk.guest.priority" }}
paramKind: {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
validations:
  - message: a guest's pod may not use this PriorityClass. {{ include "vk.guest.ask" "priority-class=NAME" }}
    expression: >-
      params.metadata.name != object.spec.?priorityClassName.orValue('') ||
      params.metadata.name.startsWith('system-') || params.?globalDefault.orValue(false) ||
      params.metadata.name in {{ toJson (include "vk.terms" . | fromJson).allow.priorityClasses }}
{{- end }}

{{- /* It is evaluated for each pod of the namespace that lacks the guest's label. Where vk made the
namespace, only a pod with a claim counts: one that fills a shared claim could also empty it. */}}
{{- define "vk.guest.otherPods" }}
paramKind: {apiVersion: v1, kind: Pod}
matchConstraints:
  resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [pods/exec, pods/attach, pods/portforward]
      operations: [CONNECT]
    - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/ephemeralcontainers], operations: [UPDATE]}
validations:
  - message: this pod is the provider's, so a guest may not enter or change it
    expression: >-
      params.metadata.name != request.name || params.metadata.?annotations[?'vk/uid'].hasValue() ||
      !(request.namespace in {{ toJson (include "vk.terms" . | fromJson).existingNamespaces }} ||
      params.spec.?volumes.orValue([]).exists(v, has(v.persistentVolumeClaim)))
{{- end }}

{{- if include "vk.invited" . }}
{{- $unlabelled := dict "key" "vk/consumer" "operator" "NotIn" "values" (list (include "vk.consumerId" .)) }}
{{- $others := dict "selector" (dict "matchExpressions" (list $unlabelled)) "parameterNotFoundAction" "Allow" }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".others" "spec" "vk.guest.otherPods" "paramRef" $others) }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".pods" "spec" "vk.guest.newPods") }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".deletions" "spec" "vk.guest.deletedPods") }}
{{- $everyClass := dict "selector" (dict) "parameterNotFoundAction" "Deny" }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".priority" "spec" "vk.guest.priority" "paramRef" $everyClass) }}
{{- end }}
