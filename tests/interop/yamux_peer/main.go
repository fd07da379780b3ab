// Speaks yamux, by the hashicorp library, on a socket that it inherits.
//
// Arguments: DESCRIPTOR ROLE STREAMS BYTES. It echoes each stream that it is offered. It also
// opens STREAMS streams, and checks that each echoes BYTES bytes and then ends.
package main

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"math/rand"
	"net"
	"os"
	"strconv"
	"sync"

	"github.com/hashicorp/yamux"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func echo(session *yamux.Session) {
	for {
		stream, err := session.AcceptStream()
		if err != nil {
			return
		}
		go func() {
			if _, err := io.Copy(stream, stream); err != nil {
				fmt.Println("error:", err)
			}
			stream.Close()
		}()
	}
}

func check(session *yamux.Session, seed, size int) {
	sent := make([]byte, size)
	rand.New(rand.NewSource(int64(seed))).Read(sent)
	stream := must(session.OpenStream())
	go func() {
		stream.Write(sent)
		stream.Close()
	}()
	if received, err := io.ReadAll(stream); err != nil {
		fmt.Println("error:", err)
	} else if !bytes.Equal(sent, received) {
		fmt.Println("error: the echo differs")
	}
}

func main() {
	start := map[string]func(io.ReadWriteCloser, *yamux.Config) (*yamux.Session, error){
		"client": yamux.Client, "server": yamux.Server,
	}[os.Args[2]]
	link := os.NewFile(uintptr(must(strconv.Atoi(os.Args[1]))), "link")
	session := must(start(must(net.FileConn(link)), nil))
	streams, size := must(strconv.Atoi(os.Args[3])), must(strconv.Atoi(os.Args[4]))
	go echo(session)
	must(session.Ping())
	var group sync.WaitGroup
	for seed := range streams {
		group.Go(func() { check(session, seed, size) })
	}
	group.Wait()
	fmt.Println("done")
	// On its input, "leave" sends a GoAway, and any other word tries to open a stream.
	for command := ""; ; {
		if _, err := fmt.Scan(&command); err != nil {
			return
		}
		if command == "leave" {
			session.GoAway()
		} else {
			_, err := session.OpenStream()
			fmt.Println("open:", err)
		}
	}
}
