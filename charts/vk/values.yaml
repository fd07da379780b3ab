# A peering is one release of this chart in each cluster, with the same values but for `side`.

# The cluster that this release is for: consumer or provider.
side: consumer
# The cluster that vk runs in. `provider` gives its admins a node's trust in the consumer.
runOn: consumer
# The peering's name, and the node's. Default: the release's.
name: ""
# Namespaces whose pods may run on the node, as NS (to the provider's NS-NAME) or NS=REMOTE.
offload: [default]
# The UID of the consumer's kube-system namespace. Needed for the provider's release.
consumerId: ""

# No image is published: build one from the Dockerfile, and name it here.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # [{name: registry}]

# Where vk reaches the consumer's API. Needed with runOn: provider.
server: ""
enrol:
  # A hook Job in the consumer gives the node its keys. `vk peer` does that itself.
  enabled: true
  timeoutSeconds: 240
# false leaves the node's serving certificates to the cluster's own approver.
approveServing: true
certificateLifetime: 2592000  # Seconds.

# As the flags of `vk run`.
nodeIp: ""
nodeLabels: {}  # {topology.kubernetes.io/zone: home}
distro: ""
supervisors: []
supervisorTlsName: ""
autonomy: false
routedPodNetwork: false
podApiServer: ""
capacity: {}  # {cpu: 8, memory: 16Gi, pods: 50, nvidia.com/gpu: 2}
remote:
  nodeSelector: {}
  tolerations: []  # [{key: gpu, operator: Exists, effect: NoSchedule}]
  runtimeClass: ""
logFormat: text
logLevel: info

# vk's own pods.
replicas: 2
# How long a replica that is stopping goes on serving, while another takes over.
lingerSeconds: 10
resources:
  requests: {cpu: 50m, memory: 96Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
podAnnotations: {}
podLabels: {}
proxy:
  # A proxy with a password belongs in a Secret: set HTTPS_PROXY through `env`.
  url: ""
  noProxy: []
env: []

serviceMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
networkPolicy:
  enabled: false
  # NetworkPolicy peers. An empty list lets anyone reach that port.
  kubeletFrom: []
  metricsFrom: []
