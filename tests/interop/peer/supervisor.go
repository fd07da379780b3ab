package main

// The data path of an RKE2 supervisor, for measurements that the Python stand-in would slow.

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"

	"github.com/rancher/remotedialer"
)

// The node that has each IP address. A real supervisor learns this from the Nodes.
var nodeAt sync.Map

// readNodes takes a node's IP address and name from each line of input, and echoes the line.
func readNodes() {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		address, node, _ := strings.Cut(lines.Text(), " ")
		nodeAt.Store(address, node)
		fmt.Println(lines.Text())
	}
}

// runSupervisor takes tunnels from nodes, and answers CONNECT.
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

// dial reaches a node's name or address through its tunnel, and any other address directly.
func dial(tunnels *remotedialer.Server, request *http.Request) (net.Conn, error) {
	host, port, _ := net.SplitHostPort(request.Host)
	if node, found := nodeAt.Load(host); found {
		host = node.(string)
	} else if net.ParseIP(host) != nil {
		return net.Dial("tcp", request.Host)
	}
	return tunnels.Dialer(host)(request.Context(), "tcp", "127.0.0.1:"+port)
}

func connect(tunnels *remotedialer.Server, w http.ResponseWriter, request *http.Request) {
	stream, err := dial(tunnels, request)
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
