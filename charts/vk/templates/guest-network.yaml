{{- /* Where a guest's pods, Services and EndpointSlices may lead. */}}

{{- /* NetworkPolicy peers, as JSON, for every address outside the given list of ranges. */}}
{{- define "vk.guest.allBut" }}
{{- $peers := list }}
{{- range $everything := list "0.0.0.0/0" "::/0" }}
{{- $except := list }}
{{- range $ }}
{{- if eq (contains ":" .) (contains ":" $everything) }}{{ $except = append $except . }}{{ end }}
{{- end }}
{{- if not (has $everything $except) }}
{{- $peers = append $peers (dict "ipBlock" (dict "cidr" $everything "except" $except)) }}
{{- end }}
{{- end }}
{{- toJson $peers }}
{{- end }}

{{- /* The IPv4 ranges of a list as pairs of numbers, first and last. CEL has no IP type on 1.30. */}}
{{- define "vk.guest.asNumbers" }}
{{- $pairs := list }}
{{- range . }}
{{- if not (contains ":" .) }}
{{- $number := 0 }}
{{- range splitList "/" . | first | splitList "." }}{{ $number = add (mul $number 256) (atoi .) }}{{ end }}
{{- $size := 1 }}
{{- range splitList "/" . | last | atoi | sub 32 | int | until }}{{ $size = mul $size 2 }}{{ end }}
{{- $first := sub $number (mod $number $size) }}
{{- $pairs = append $pairs (list $first (add $first $size -1)) }}
{{- end }}
{{- end }}
{{- toJson $pairs }}
{{- end }}

{{- define "vk.guest.services" }}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [services], operations: [CREATE, UPDATE]}
variables:
  - {{ include "vk.guest.old" . }}
  - name: newAddresses
    expression: >-
      object.spec.?clusterIPs.orValue([]).filter(address, address != 'None' &&
      !(address in variables.old.?spec.?clusterIPs.orValue([])))
validations:
  - message: a guest's Service may have no external IP, node port or load balancer
    expression: "!has(object.spec.externalIPs) && object.spec.type in ['ClusterIP', 'ExternalName']"
  - message: a guest's Service may not have the address of the provider's DNS
    expression: variables.newAddresses.all(address, !(address in {{ toJson .Values.invitation.provider.dns }}))
  {{- if not .Values.network }}
  # The address is allocated before admission. Only managedFields shows whether the request had one.
  - message: a guest's Service may not choose its ClusterIP. Leave that out
    expression: >-
      size(variables.newAddresses) == 0 || (has(object.metadata.managedFields) &&
      object.metadata.managedFields.all(each, !each.?fieldsV1[?'f:spec'][?'f:clusterIP'].hasValue()))
  {{- end }}
{{- end }}

{{- /* A node or a proxy that follows an endpoint is bound by no NetworkPolicy of the guest's. */}}
{{- define "vk.guest.slices" }}
{{- $closed := include "vk.guest.notInternet" . | fromJsonArray }}
{{- $granted := list }}
{{- range .Values.invitation.allow.egress }}
{{- $range := include "vk.guest.asNumbers" (list .cidr) | trimAll "[]" }}
{{- if $range }}{{ $granted = append $granted (printf "[%s,%d]" $range (int .port)) }}{{ end }}
{{- end }}
{{- /* IPv6 ranges cannot be compared, so a public one among them closes all of IPv6. */}}
{{- $publicIPv6 := "true" }}
{{- range concat .Values.invitation.provider.ranges .Values.invitation.denyEgress }}
{{- if and (contains ":" .) (not (hasPrefix "f" .)) }}{{ $publicIPv6 = "false" }}{{ end }}
{{- end }}
  # The gateway is the provider's own program, and its slices lead to its own pods.
  - name: not-the-gateway
    expression: >-
      request.userInfo.username !=
      'system:serviceaccount:{{ .Release.Namespace }}:{{ include "vk.fullname" . }}-gateway'
  - name: changed
    expression: >-
      oldObject == null || object.?endpoints != oldObject.?endpoints || object.?ports != oldObject.?ports
matchConstraints:
  resourceRules:
    - apiGroups: [discovery.k8s.io]
      apiVersions: [v1]
      resources: [endpointslices]
      operations: [CREATE, UPDATE]
variables:
  - {name: endpoints, expression: "object.?endpoints.orValue(null) == null ? [] : object.endpoints"}
  - {name: ports, expression: "object.?ports.orValue(null) == null ? [] : object.ports"}
  - {name: closed, expression: "{{ include "vk.guest.asNumbers" $closed }}"}
  # Each has a third number: its port, or 0 for all.
  - name: granted
    expression: >-
      dyn([{{ join "," $granted }}]).filter(range, range[2] == 0 ||
      variables.ports.all(each, each.?port.orValue(0) == range[2]))
validations:
  - message: >-
      a guest's EndpointSlice may lead only to the internet.
      {{ include "vk.guest.ask" "egress=CIDR" }}
    expression: >-
      object.addressType != 'IPv4' || variables.endpoints.all(endpoint, endpoint.addresses
      .map(address, address.split('.'))
      .map(parts, int(parts[0]) * 16777216 + int(parts[1]) * 65536 + int(parts[2]) * 256 + int(parts[3]))
      .all(number, variables.granted.exists(range, range[0] <= number && number <= range[1]) ||
      !variables.closed.exists(range, range[0] <= number && number <= range[1])))
  - message: >-
      a guest's IPv6 EndpointSlice may lead only to the internet, and only if the provider has no
      public IPv6 range. Use an ExternalName
    expression: >-
      object.addressType != 'IPv6' || variables.endpoints.all(endpoint, {{ $publicIPv6 }} &&
      endpoint.addresses.all(address, address.matches('^[23][0-9a-fA-F]{3}:') && !address.startsWith('2002:')))
{{- end }}

{{- define "vk.guest.inNamespaces" -}}
{matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}]}
{{- end }}

{{- if include "vk.invited" . }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".services" "spec" "vk.guest.services") }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".slices" "spec" "vk.guest.slices") }}
{{- $terms := .Values.invitation }}
{{- $mapped := include "vk.guest.namespaces" . | fromJsonArray }}
{{- $metadata := include "vk.metadata" . | fromYaml }}
{{- $guestsPods := dict "matchLabels" (dict "vk/consumer" .Values.consumerId) }}
{{- $own := list }}
{{- range $mapped }}
{{- if not (has . $terms.existingNamespaces) }}{{ $own = append $own . }}{{ end }}
{{- end }}
{{- $internet := include "vk.guest.allBut" (include "vk.guest.notInternet" . | fromJsonArray) }}
{{- $notTheProvider := include "vk.guest.allBut" (include "vk.guest.closedRanges" . | fromJsonArray) }}
{{- range $mapped }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- set $metadata "namespace" . | toYaml | nindent 2 }}
spec:
  podSelector: {{ ternary (dict) $guestsPods (has . $own) | toJson }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector: {{ include "vk.guest.inNamespaces" (append $mapped $.Release.Namespace) }}
  egress:
    # Its own pods, its gateway, and the namespaces that the terms name.
    - to:
        - namespaceSelector: {{ include "vk.guest.inNamespaces" (concat $own (list $.Release.Namespace) $terms.allow.namespaces) }}
        {{- with $terms.existingNamespaces }}
        - namespaceSelector: {{ include "vk.guest.inNamespaces" . }}
          podSelector: {{ toJson $guestsPods }}
        {{- end }}
    # DNS. A cache on the node listens on an address that the kubelets name, usually one of these.
    - to:
        - namespaceSelector: {{ include "vk.guest.inNamespaces" (list "kube-system") }}
        {{- range concat $terms.provider.dns (list "169.254.20.10" "169.254.25.10") | uniq }}
        - ipBlock: {cidr: "{{ . }}/{{ ternary 128 32 (contains ":" .) }}"}
        {{- end }}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - namespaceSelector: {{ include "vk.guest.inNamespaces" (list "openshift-dns") }}
      ports: [{port: 5353, protocol: UDP}, {port: 5353, protocol: TCP}]
    {{- /* A rule with no peer would allow everything. */}}
    {{- if ne $internet "[]" }}
    - to: {{ $internet }}
    # The consumer's API. The guest's word cannot open an address, so its usual port is open instead.
    - to: {{ $notTheProvider }}
      ports: [{port: 6443, protocol: TCP}]
    {{- end }}
    {{- range $terms.allow.egress }}
    - to: [{ipBlock: {cidr: {{ quote .cidr }}}}]
      {{- with .port }}
      ports: [{port: {{ int . }}, protocol: TCP}, {port: {{ int . }}, protocol: UDP}]
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
