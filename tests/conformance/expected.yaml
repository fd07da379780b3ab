# Every spec that fails, by cause. docs/develop/conformance.md describes the setups.

- cause: The kernel has no dummy network device, so a real node fails too.
  setups: [routed, pod-ips, network, real]
  unless the kernel has: dummy
  specs:
    - "[sig-node] PrivilegedPod [NodeConformance] should enable privileged commands [LinuxOnly]"

- cause: It dials a NodePort at the virtual node's address, where only the kubelet API listens.
  setups: [routed, pod-ips, network]
  specs:
    - "[sig-network] Services should be able to change the type from ExternalName to NodePort [Conformance]"
    - "[sig-network] Services should be able to create a functioning NodePort service [Conformance]"
    - "[sig-network] Services should be able to switch session affinity for NodePort service [LinuxOnly] [Conformance]"
    - "[sig-network] Services should have session affinity work for NodePort service [LinuxOnly] [Conformance]"

- cause: It uses the virtual node's address as a host's own.
  setups: [routed, pod-ips, network]
  specs:
    - "[sig-network] HostPort validates that there is no conflict between pods with same hostPort but different hostIP and protocol [LinuxOnly] [Conformance]"

- cause: It expects a pod's own port in its endpoint, which has a gateway's address and port.
  setups: [network]
  specs:
    - "[sig-cli] Kubectl client Kubectl expose should create services for rc [Conformance]"
    - "[sig-network] Services should serve endpoints on same port and different protocols [Conformance]"
    - "[sig-network] Services should serve multiport endpoints from pods [Conformance]"

- cause: It reads status.podIP.
  setups: [network]
  specs:
    - "[sig-network] EndpointSlice should create Endpoints and EndpointSlices for Pods matching a Service [Conformance]"
    - "[sig-network] EndpointSlice should support a Service with multiple endpoint IPs specified in multiple EndpointSlices [Conformance]"
    - "[sig-network] EndpointSlice should support a Service with multiple ports specified in multiple EndpointSlices [Conformance]"
    - "[sig-network] Networking Granular Checks: Pods should function for intra-pod communication: http [NodeConformance] [Conformance]"
    - "[sig-network] Networking Granular Checks: Pods should function for intra-pod communication: udp [NodeConformance] [Conformance]"
    - "[sig-network] Networking Granular Checks: Pods should function for node-pod communication: http [LinuxOnly] [NodeConformance] [Conformance]"
    - "[sig-network] Networking Granular Checks: Pods should function for node-pod communication: udp [LinuxOnly] [NodeConformance] [Conformance]"
    - "[sig-node] Container Lifecycle Hook when create a pod with lifecycle hook should execute poststart exec hook properly [NodeConformance] [Conformance]"
    - "[sig-node] Container Lifecycle Hook when create a pod with lifecycle hook should execute poststart http hook properly [NodeConformance] [Conformance]"
    - "[sig-node] Container Lifecycle Hook when create a pod with lifecycle hook should execute poststart https hook properly [MinimumKubeletVersion:1.23] [NodeConformance]"
    - "[sig-node] Container Lifecycle Hook when create a pod with lifecycle hook should execute prestop exec hook properly [NodeConformance] [Conformance]"
    - "[sig-node] Container Lifecycle Hook when create a pod with lifecycle hook should execute prestop http hook properly [NodeConformance] [Conformance]"
    - "[sig-node] Container Lifecycle Hook when create a pod with lifecycle hook should execute prestop https hook properly [MinimumKubeletVersion:1.23] [NodeConformance]"
    - "[sig-node] PreStop should call prestop when killing a pod [Conformance]"

- cause: It has the API server dial a pod's IP, through pods/proxy or services/proxy.
  setups: [network]
  specs:
    - "[sig-apps] ReplicaSet should serve a basic image on each replica with a public image [Conformance]"
    - "[sig-apps] ReplicationController should serve a basic image on each replica with a public image [Conformance]"
    - "[sig-cli] Kubectl client Guestbook application should create and stop a working application [Conformance]"
    - "[sig-cli] Kubectl client Update Demo should create and stop a replication controller [Conformance]"
    - "[sig-cli] Kubectl client Update Demo should scale a replication controller [Conformance]"
    - "[sig-network] DNS should provide /etc/hosts entries for the cluster [Conformance]"
    - "[sig-network] DNS should provide DNS for ExternalName services [Conformance]"
    - "[sig-network] DNS should provide DNS for pods for Hostname [Conformance]"
    - "[sig-network] DNS should provide DNS for pods for Subdomain [Conformance]"
    - "[sig-network] DNS should provide DNS for services [Conformance]"
    - "[sig-network] DNS should provide DNS for the cluster [Conformance]"
    - "[sig-network] DNS should resolve DNS of partial qualified names for services [LinuxOnly] [Conformance]"
    - "[sig-network] Proxy version v1 A set of valid responses are returned for both pod and service Proxy [Conformance]"
    - "[sig-network] Proxy version v1 should proxy through a service and a pod [Conformance]"

- cause: It names an offloaded pod by its address in an ipBlock.
  setups: [routed, pod-ips, network]
  specs:
    - "[sig-network] Netpol NetworkPolicy between server and client should allow egress access to server in CIDR block [Feature:NetworkPolicy]"
    - "[sig-network] Netpol NetworkPolicy between server and client should enforce except clause while egress access to server in CIDR block [Feature:NetworkPolicy]"
    - "[sig-network] Netpol NetworkPolicy between server and client should ensure an IP overlapping both IPBlock.CIDR and IPBlock.Except is allowed [Feature:NetworkPolicy]"
