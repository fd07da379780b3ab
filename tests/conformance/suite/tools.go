//go:build tools

// Keeps in go.mod what the runner and the programs of the test images need.
package conformance

import (
	_ "github.com/onsi/ginkgo/v2/ginkgo"
	_ "k8s.io/kubernetes/test/images/agnhost"
)
