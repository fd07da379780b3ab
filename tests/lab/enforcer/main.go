// The lab's enforcer of NetworkPolicies: kube-router's controller alone, which is what k3s embeds.
// It takes kube-router's flags, and builds in a fraction of that program's time.
package main

import (
	"log"
	"sync"

	"github.com/cloudnativelabs/kube-router/v2/pkg/controllers/netpol"
	"github.com/cloudnativelabs/kube-router/v2/pkg/healthcheck"
	"github.com/cloudnativelabs/kube-router/v2/pkg/options"
	"github.com/spf13/pflag"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	settings := options.NewKubeRouterConfig()
	settings.AddFlags(pflag.CommandLine)
	pflag.Parse()

	access := must(clientcmd.BuildConfigFromFlags("", settings.Kubeconfig))
	client := must(kubernetes.NewForConfig(access))
	caches := informers.NewSharedInformerFactory(client, 0)
	pods := caches.Core().V1().Pods().Informer()
	namespaces := caches.Core().V1().Namespaces().Informer()
	policies := caches.Networking().V1().NetworkPolicies().Informer()
	never := make(chan struct{})
	caches.Start(never)
	caches.WaitForCacheSync(never)

	tables, sets, err := netpol.NewIPTablesHandlers(settings)
	if err != nil {
		log.Fatal(err)
	}
	controller := must(netpol.NewNetworkPolicyController(
		client, settings, pods, policies, namespaces, new(sync.Mutex), tables, sets))
	must(pods.AddEventHandler(controller.PodEventHandler))
	must(namespaces.AddEventHandler(controller.NamespaceEventHandler))
	must(policies.AddEventHandler(controller.NetworkPolicyEventHandler))

	// The controller blocks unless something takes its heartbeats.
	heartbeats := make(chan *healthcheck.ControllerHeartbeat)
	go func() {
		for range heartbeats {
		}
	}()
	var running sync.WaitGroup
	running.Add(1)
	controller.Run(heartbeats, never, &running)
}
