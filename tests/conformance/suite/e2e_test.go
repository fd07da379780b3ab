// Kubernetes' e2e specs, unmodified. Only the framework's way of making a namespace is replaced:
// vk offloads a fixed list of namespaces, so each spec takes one from the pool that pool.py keeps.
package conformance

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	clientset "k8s.io/client-go/kubernetes"
	"k8s.io/kubernetes/test/e2e/framework"
	"k8s.io/kubernetes/test/e2e/framework/config"
	"k8s.io/kubernetes/test/e2e/framework/testfiles"
	manifests "k8s.io/kubernetes/test/e2e/testing-manifests"
	"k8s.io/kubernetes/test/fixtures"
	"k8s.io/kubernetes/test/utils/image"

	_ "k8s.io/kubernetes/test/e2e/apps"
	_ "k8s.io/kubernetes/test/e2e/auth"
	_ "k8s.io/kubernetes/test/e2e/common/network"
	_ "k8s.io/kubernetes/test/e2e/common/node"
	_ "k8s.io/kubernetes/test/e2e/common/storage"
	_ "k8s.io/kubernetes/test/e2e/kubectl"
	_ "k8s.io/kubernetes/test/e2e/network"
	_ "k8s.io/kubernetes/test/e2e/node"
	_ "k8s.io/kubernetes/test/utils/format"
)

// takeNamespace claims a name from the folder $NAMESPACE_POOL; removing its file is the lock.
func takeNamespace(ctx context.Context, base string, c clientset.Interface, labels map[string]string) (*v1.Namespace, error) {
	pool := os.Getenv("NAMESPACE_POOL")
	for deadline := time.Now().Add(5 * time.Minute); time.Now().Before(deadline) && ctx.Err() == nil; time.Sleep(time.Second) {
		free, _ := os.ReadDir(pool)
		for _, entry := range free {
			if os.Remove(filepath.Join(pool, entry.Name())) != nil {
				continue
			}
			ginkgo.AddReportEntry("namespace "+entry.Name(), ginkgo.ReportEntryVisibilityNever)
			labels["e2e-run"] = string(framework.RunID)
			patch, _ := json.Marshal(map[string]any{"metadata": map[string]any{"labels": labels}})
			return c.CoreV1().Namespaces().Patch(ctx, entry.Name(), types.MergePatchType, patch, metav1.PatchOptions{})
		}
	}
	return nil, fmt.Errorf("the namespace pool %s stays empty", pool)
}

func TestMain(m *testing.M) {
	config.CopyFlags(config.Flags, flag.CommandLine)
	framework.RegisterCommonFlags(flag.CommandLine)
	framework.RegisterClusterFlags(flag.CommandLine)
	flag.Parse()
	if framework.TestContext.ListImages {
		for _, each := range image.GetImageConfigs() {
			fmt.Println(each.GetE2EImage())
		}
		return
	}
	testfiles.AddFileSource(manifests.GetE2ETestingManifestsFS())
	testfiles.AddFileSource(fixtures.GetTestFixturesFS())
	framework.AfterReadingAllFlags(&framework.TestContext)
	framework.TestContext.CreateTestingNS = takeNamespace
	framework.TestContext.IPFamily = "ipv4"
	os.Exit(m.Run())
}

func TestE2E(t *testing.T) {
	gomega.RegisterFailHandler(framework.Fail)
	suite, reporter := framework.CreateGinkgoConfig()
	ginkgo.RunSpecs(t, "Kubernetes e2e on vk", suite, reporter)
}
