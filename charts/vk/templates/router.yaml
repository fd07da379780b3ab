{{- /* The routers of podIps. They hold no right in the cluster: their token is for the gateway alone. */}}
{{- define "vk.rules.gateway.routers" }}
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
{{- end }}

{{- if .Values.podIps }}
{{- if not .Values.network }}
{{- fail "podIps has no use without the gateways. Set network to true." }}
{{- end }}
{{- if .Values.routedPodNetwork }}
{{- fail "podIps and routedPodNetwork are two ways to reach pod IPs. Set only one." }}
{{- end }}
{{- $name := include "vk.name" . }}
{{- $fullname := printf "vk-%s-router" $name }}
{{- $gateway := printf "vk-%s-gateway" $name }}
{{- $router := dict "Values" .Values "Release" .Release "component" "router" "labels" (dict "vk/router" $name) }}
{{- $metadata := dict "name" $fullname "namespace" .Release.Namespace "labels" (include "vk.labels" . | fromYaml) }}
{{- $pod := include "vk.pod" $router | fromYaml }}
{{- $container := include "vk.container" $router | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
automountServiceAccountToken: false
{{- include "vk.grant" (dict "root" . "name" (printf "%s:routers" (include "vk.gateway.role" .)) "account" $gateway "rules" "vk.rules.gateway.routers") }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  revisionHistoryLimit: 3
  minReadySeconds: 2
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  selector:
    matchLabels: {{- include "vk.selector" $router | nindent 6 }}
  template:
    {{- /* Replacing a router breaks its connections, so no other option does that. */}}
    metadata: {{- omit (include "vk.podMetadata" $router | fromYaml) "annotations" | toYaml | nindent 6 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- with pick $pod "imagePullSecrets" "priorityClassName" }}{{ toYaml . | nindent 6 }}{{ end }}
      # Every real node needs one, whatever nodes vk's other pods keep to.
      affinity: {{ pick $pod.affinity "nodeAffinity" | toJson }}
      tolerations: [{operator: Exists}]
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      serviceAccountName: {{ $fullname }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      securityContext:
        runAsUser: 0  # A container's capabilities reach no other user.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{- omit $container "env" "securityContext" | toYaml | nindent 10 }}
          args:
            - router
            - {{ quote $name }}
            - --side={{ .Values.side }}
            - --namespace={{ .Release.Namespace }}
            - --node=$(NODE)
            - --addresses=$(ADDRESSES)
            - --log-format={{ .Values.logFormat }}
            - --log-level={{ .Values.logLevel }}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: ADDRESSES, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
          volumeMounts:
            - {name: token, mountPath: /run/vk, readOnly: true}
            - {name: tun, mountPath: /dev/net/tun}
      volumes:
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: {{ $gateway }}}
        - name: tun
          hostPath: {path: /dev/net/tun, type: CharDevice}
{{- end }}
