// The lab's other datastore: kine, which is how k3s keeps a cluster in SQLite.
package main

import (
	"log"
	"os"

	"github.com/k3s-io/kine/pkg/app"
)

func main() {
	if err := app.New().Run(os.Args); err != nil {
		log.Fatal(err)
	}
}
