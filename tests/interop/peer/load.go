package main

// The benchmark's load, made here so that no Python process but the one measured is in its path.

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"io"
	"math/rand"
	"net"
	"os"
	"time"

	"github.com/rancher/remotedialer"
)

const piece = 32 << 10 // What k3s copies at a time.

// A request opens each connection to the target.
type request struct {
	Mode byte // 'e': echo; 'd': the target sends; 'u': the target receives.
	Size int64
	Rate int64 // Bytes a second, or 0 for no limit.
}

// A job is one line of JSON on the server's stdin.
type job struct {
	Key, Target, Mode string
	Size, Rate        int64
	Echoes            int
	Interval          float64 // Seconds between echoes.
}

type result struct {
	Error   string    `json:"error"`
	Seconds float64   `json:"seconds"` // For the bulk transfer.
	Echoes  []float64 `json:"echoes"`  // Seconds for each.
}

var noise = func() []byte {
	data := make([]byte, 31*piece)
	rand.New(rand.NewSource(1)).Read(data)
	return data
}()

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func runJobs(server *remotedialer.Server) {
	jobs, results := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var j job
		if jobs.Decode(&j) != nil {
			return
		}
		var r result
		open := func(q request) (net.Conn, error) {
			conn, err := server.Dialer(j.Key)(context.Background(), "tcp", j.Target)
			if err == nil {
				err = binary.Write(conn, binary.BigEndian, q)
			}
			return conn, err
		}
		echoed := make(chan error)
		go func() { echoed <- timeEchoes(open, j, &r) }()
		if err := errors.Join(timeBulk(open, j, &r), <-echoed); err != nil {
			r.Error = err.Error()
		}
		results.Encode(r)
	}
}

func timeBulk(open func(request) (net.Conn, error), j job, r *result) error {
	if j.Size == 0 {
		return nil
	}
	start := time.Now()
	q := request{j.Mode[0], j.Size, j.Rate}
	conn, err := open(q)
	if err != nil {
		return err
	}
	defer conn.Close()
	if q.Mode == 'u' {
		err = send(conn, q)
	} else {
		err = receive(conn, q)
	}
	r.Seconds = time.Since(start).Seconds()
	return err
}

// timeEchoes sends on a fixed schedule, without waiting for answers, so a stall counts in full.
func timeEchoes(open func(request) (net.Conn, error), j job, r *result) error {
	if j.Echoes == 0 {
		return nil
	}
	conn, err := open(request{Mode: 'e'})
	if err != nil {
		return err
	}
	defer conn.Close()
	sent := make(chan time.Time, j.Echoes)
	go func() {
		start := time.Now()
		for i := range j.Echoes {
			due := time.Duration(float64(i+1) * j.Interval * float64(time.Second))
			time.Sleep(time.Until(start.Add(due)))
			sent <- time.Now()
			conn.Write([]byte{byte(i)})
		}
	}()
	answer := make([]byte, 1)
	for i := range j.Echoes {
		if _, err := io.ReadFull(conn, answer); err != nil {
			return err
		}
		r.Echoes = append(r.Echoes, time.Since(<-sent).Seconds())
		if answer[0] != byte(i) {
			return errors.New("the echo differs")
		}
	}
	return nil
}

func serveTarget(conn net.Conn) {
	var q request
	if binary.Read(conn, binary.BigEndian, &q) != nil {
		return
	}
	switch q.Mode {
	case 'e':
		io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}) // Wrapped, or Go would splice.
	case 'd':
		send(conn, q)
	case 'u':
		receive(conn, q)
	}
}

// send writes the data and its checksum, then waits for the receiver to agree.
func send(conn net.Conn, q request) error {
	sum, start := crc32.New(castagnoli), time.Now()
	for done := int64(0); done < q.Size; done += piece {
		if q.Rate > 0 {
			due := time.Duration(float64(done) / float64(q.Rate) * float64(time.Second))
			time.Sleep(time.Until(start.Add(due)))
		}
		data := noise[done%int64(len(noise)):][:min(piece, q.Size-done)]
		sum.Write(data)
		if _, err := conn.Write(data); err != nil {
			return err
		}
	}
	binary.Write(conn, binary.BigEndian, sum.Sum32())
	if _, err := io.ReadFull(conn, make([]byte, 1)); err != nil {
		return errors.Join(errors.New("the receiver did not confirm the checksum"), err)
	}
	return nil
}

func receive(conn net.Conn, q request) error {
	sum := crc32.New(castagnoli)
	if _, err := io.CopyN(sum, conn, q.Size); err != nil {
		return err
	}
	var want uint32
	if binary.Read(conn, binary.BigEndian, &want) != nil || want != sum.Sum32() {
		return errors.New("the checksum differs")
	}
	_, err := conn.Write([]byte{1})
	return err
}
