{{- /* Where a guest's Services and EndpointSlices may lead. The agent confines its pods. */}}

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
    expression: variables.newAddresses.all(address, !(address in {{ toJson (include "vk.terms" . | fromJson).provider.dns }}))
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
{{- $terms := include "vk.terms" . | fromJson }}
{{- $ranges := .Files.Get "guest-ranges.yaml" | fromYaml }}
{{- $closed := concat $ranges.private $ranges.special $terms.provider.ranges $terms.denyEgress | uniq }}
{{- $granted := list }}
{{- range $terms.allow.egress }}
{{- $range := include "vk.guest.asNumbers" (list .cidr) | trimAll "[]" }}
{{- if $range }}{{ $granted = append $granted (printf "[%s,%d]" $range (int .port)) }}{{ end }}
{{- end }}
{{- /* IPv6 ranges cannot be compared, so a public one among them closes all of IPv6. */}}
{{- $publicIPv6 := "true" }}
{{- range concat $terms.provider.ranges $terms.denyEgress }}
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

{{- if include "vk.invited" . }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".services" "spec" "vk.guest.services") }}
{{- include "vk.guest.policy" (dict "root" . "suffix" ".slices" "spec" "vk.guest.slices") }}
{{- end }}
