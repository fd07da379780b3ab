package main

// The data path of an RKE2 supervisor, for measurements that the Python stand-in would slow.

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"

	"github.com/rancher/remotedialer"
)

// runSupervisor takes tunnels from nodes, and sends a CONNECT for a node's name through its tunnel.
func runSupervisor(address, cert, key, clientCA string) {
	tunnels := remotedialer.New(func(request *http.Request) (string, bool, error) {
		caller := request.TLS.PeerCertificates[0].Subject.CommonName
		node, isNode := strings.CutPrefix(caller, "system:node:")
		return node, isNode, nil
	}, remotedialer.DefaultErrorWriter)
	listener := must(tls.Listen("tcp", address, &tls.Config{
		Certificates: []tls.Certificate{must(tls.LoadX509KeyPair(cert, key))},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    readPool(clientCA),
	}))
	fmt.Println(listener.Addr())
	http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		switch {
		case request.Method == http.MethodConnect:
			connect(tunnels, w, request)
		case request.URL.Path == "/v1-rke2/connect":
			tunnels.ServeHTTP(w, request)
		default:
			http.NotFound(w, request)
		}
	}))
}

func connect(tunnels *remotedialer.Server, w http.ResponseWriter, request *http.Request) {
	node, port, _ := net.SplitHostPort(request.Host)
	stream, err := tunnels.Dialer(node)(request.Context(), "tcp", "127.0.0.1:"+port)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	defer stream.Close()
	caller, _, err := w.(http.Hijacker).Hijack()
	if err != nil {
		return
	}
	defer caller.Close()
	io.WriteString(caller, "HTTP/1.1 200 OK\r\n\r\n")
	join(caller, stream)
}
