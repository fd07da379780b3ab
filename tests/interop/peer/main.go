// Command peer is the Go remotedialer library's end of the interop tests and the benchmark.
//
//	peer server [CERT KEY]   prints its tunnel and relay addresses, then takes jobs on stdin
//	peer client URL KEY [CA] connects as KEY and dials whatever it is asked to
//	peer target              prints the address of the service that jobs talk to
//	peer supervisor ADDRESS CERT KEY CLIENT-CA
//	                         joins an apiserver to nodes' tunnels; takes nodes' addresses on stdin
//
// Each exits when its stdin closes, so none outlives the process that started it.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"

	"github.com/gorilla/websocket"
	"github.com/rancher/remotedialer"
	"github.com/sirupsen/logrus"
)

const keyHeader = "Client-Key"

func main() {
	logrus.SetLevel(logrus.WarnLevel)
	switch args := os.Args[2:]; os.Args[1] {
	case "server":
		runServer(args)
		return
	case "client":
		go runClient(args[0], args[1], args[2:])
	case "supervisor":
		go runSupervisor(args[0], args[1], args[2], args[3])
		readNodes()
	case "target":
		listener := listen()
		fmt.Println(listener.Addr())
		go acceptAll(listener, serveTarget)
	}
	io.Copy(io.Discard, os.Stdin)
}

func runServer(keyPair []string) {
	server := remotedialer.New(func(request *http.Request) (string, bool, error) {
		key := request.Header.Get(keyHeader)
		return key, key != "", nil
	}, remotedialer.DefaultErrorWriter)
	tunnels, relays := listen(), listen()
	if len(keyPair) == 2 {
		certificate := must(tls.LoadX509KeyPair(keyPair[0], keyPair[1]))
		tunnels = tls.NewListener(tunnels, &tls.Config{Certificates: []tls.Certificate{certificate}})
	}
	go http.Serve(tunnels, server)
	go acceptAll(relays, func(caller net.Conn) { relay(server, caller) })
	fmt.Println(tunnels.Addr(), relays.Addr())
	runJobs(server)
}

// relay reads "KEY ADDRESS\n" and joins the caller to that address through KEY's tunnel.
func relay(server *remotedialer.Server, caller net.Conn) {
	var key, address string
	if _, err := fmt.Fscanln(caller, &key, &address); err != nil {
		return
	}
	stream, err := server.Dialer(key)(context.Background(), "tcp", address)
	if err != nil {
		fmt.Fprint(caller, err)
		return
	}
	defer stream.Close()
	join(caller, stream)
}

// join copies both ways. Like k3s, it returns as soon as either direction ends.
func join(caller, stream net.Conn) {
	done := make(chan struct{}, 2)
	go func() { io.Copy(stream, caller); done <- struct{}{} }()
	go func() { io.Copy(caller, stream); done <- struct{}{} }()
	<-done
}

func runClient(url, key string, ca []string) {
	dialer := &websocket.Dialer{}
	if len(ca) == 1 {
		dialer.TLSClientConfig = &tls.Config{RootCAs: readPool(ca[0])}
	}
	allow := func(network, address string) bool { return true }
	connected := func(context.Context, *remotedialer.Session) error {
		fmt.Println("connected")
		return nil
	}
	headers := http.Header{keyHeader: {key}}
	log.Fatal(remotedialer.ConnectToProxy(context.Background(), url, headers, allow, dialer, connected))
}

func readPool(file string) *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(must(os.ReadFile(file)))
	return pool
}

func listen() net.Listener {
	return must(net.Listen("tcp", "127.0.0.1:0"))
}

func acceptAll(listener net.Listener, serve func(net.Conn)) {
	for {
		conn := must(listener.Accept())
		go func() {
			defer conn.Close()
			serve(conn)
		}()
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
