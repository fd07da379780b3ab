# A peering is one release of this chart in each cluster, with the same values but for `side`.

# The cluster that this release is for: consumer or provider.
side: consumer
# The peering's name, and the node's. Default: the release's.
name: ""
# Namespaces whose pods may run on the node, as NS (to the provider's NS-NAME) or NS=REMOTE.
offload: [default]
# What the provider calls this consumer. Default: derived from the release's namespace and the name.
consumerId: ""

# A published chart names its own image here. In a checkout, build one from the Dockerfile.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # [{name: registry}]

enrol:
  # A hook Job in the consumer gives the node its keys. `vk peer` does that itself.
  enabled: true
  timeoutSeconds: 240

# Before an upgrade, a hook Job hands an earlier vk's objects to the controllers. `vk peer` does
# that itself.
handover: true

# vk's own pods.
replicas: 2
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

# The gateways of `network`. They share the other settings above.
gateway:
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {memory: 512Mi}

# The agent, in the provider. It shares the other settings above.
agent:
  resources:
    requests: {cpu: 10m, memory: 48Mi}
    limits: {memory: 256Mi}

# A guest's terms. `vk invite` sets these, on the provider's release.
invitation:
  enabled: false
  providerId: ""
  # Limits of each namespace's ResourceQuota, on top of those in guest-quota.yaml.
  quota: {}
  # By provider namespace: limits that replace both, as the namespace uses more already.
  namespaceQuota: {}
  # Mapped namespaces that are the provider's own. There, only what has vk's labels is the guest's.
  existingNamespaces: []
  # What the guest may use beyond the defaults.
  allow:
    tolerations: []  # KEY[=VALUE][:EFFECT]
    priorityClasses: []
    runtimeClasses: []
    schedulers: []
    finalizers: []
    storageClasses: []
    volumes: []  # Kinds of volume, such as nfs.
    namespaces: []  # The provider's namespaces that its pods may connect to.
    egress: []  # [{cidr: 10.1.0.0/16}, {cidr: 10.2.0.5/32, port: 443}]
    gracePeriodSeconds: 3600
    ephemeralStorage: 20Gi  # For each container.
  # Address ranges to close, besides the private ones and the provider's own.
  denyEgress: []
  # What `vk invite` has found in the provider.
  provider:
    ranges: []  # Of its nodes, API servers, pods and Services.
    dns: []  # The addresses of its DNS.
    defaultStorageClasses: []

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

# The peering's options, each with the flag of `vk run` that it becomes.
# What follows is generated from vk/peering/config.py by `python -m vk.install.chart_files`.
# --pod-security: The level of provider namespaces that vk makes. Default: baseline, or the
# provider's own default if that is stricter.
podSecurity: ""
# --server: The consumer's API, as the provider reaches it with dialFrom: provider.
server: ""
# --remote-server: Where vk reaches the provider's API, if not at the kubeconfig's address.
remoteServer: ""
# --dial-from: The cluster that dials the other's API server. Default: the one that can.
dialFrom: "consumer"
# --node-ip: The Node's address, which must lead to vk. Default: vk finds one, if it needs any.
nodeIp: ""
# --node-label: Labels for the Node, such as {topology.kubernetes.io/zone: home}.
nodeLabels: {}
# --distro: What the consumer runs. Default: read from its version.
distro: ""
# --supervisor: A server's supervisor, instead of the discovered ones. Give it once for each
# server.
supervisors: []
# --supervisor-tls-name: The name to expect in the supervisors' certificates, instead of their
# addresses.
supervisorTlsName: ""
# --cpu, --memory, --pods, --resource: What to offer, such as {cpu: 8, nvidia.com/gpu: 2}.
# Default: what is free.
capacity: {}
remote:
  # --remote-node-selector: Use only the provider's nodes with this label.
  nodeSelector: {}
  # --remote-toleration: For offloaded pods, such as [{key: gpu, operator: Exists}].
  tolerations: []
  # --remote-runtime-class: The provider's RuntimeClass for pods that name none.
  runtimeClass: ""
  # --remote-storage-class: With --volumes, the provider's StorageClass for new claims. Default:
  # its default.
  storageClass: ""
# --place: Send namespaces' new pods to the node: {shop: overflow, ci: always}.
place: {}
# --guest: The name that the provider has invited. `vk peer --invitation` sets it.
guest: ""
# --network: Carry Services and DNS between the clusters, through a gateway in each.
network: false
# --expose: With --network, also let offloaded pods reach these Services.
expose: []
# --link-address: With --network, dial the other cluster's gateway here, not through its API
# server.
linkAddress: ""
# --volumes: Add a StorageClass with the peering's name, whose claims are made in the provider.
volumes: false
# --routed-pod-network: The consumer can reach the provider's pod IPs, so report them.
routedPodNetwork: false
# --pod-api-server: The consumer's API server as offloaded pods reach it. Default: as vk does.
podApiServer: ""
# --autonomy: Keep every offloaded pod bound through an outage of any length, not only those that
# can run nowhere else.
autonomy: false
# --approve-serving: Approve the node's own serving certificates (default), or leave that to the
# cluster.
approveServing: true
# --certificate-lifetime: How long each certificate lasts, in seconds.
certificateLifetime: 2592000
# --linger: When stopped, go on serving for this long while another replica takes over.
lingerSeconds: 10
# --log-format: The format of vk's log. Default: text.
logFormat: "text"
# --log-level: The least severity that is logged. Default: info.
logLevel: "info"
