package main

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http/httputil"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/tidwall/gjson"
)

// stubDevices is the stand-in emulator of the Mac that the stub runs on.
const stubDevices = `{"devices":[{"platform":"android","id":"emulator-5554","name":"Pixel 1","kind":"emulator","target":"mobile","booted":true}]}`

// stub stands in for the agent-device daemon, and answers at once.
type stub struct {
	// replies holds whole responses, by command and argument.
	replies sync.Map
	peers   sync.Pool
}

// serveStub listens on addr. Under a host agent it registers as a daemon does.
func serveStub(addr string) error {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	if dir := os.Getenv("AGENT_DEVICE_STATE_DIR"); dir != "" {
		registration := fmt.Appendf(nil, `{"httpPort":%s,"token":"the-stub-daemons-token","version":"0.21.36","policyDigest":"stub"}`, portOf(listener.Addr().String()))
		if err := os.WriteFile(filepath.Join(dir, "daemon.json"), registration, 0o600); err != nil {
			return err
		}
	}
	s := &stub{peers: sync.Pool{New: func() any { return new(client) }}}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go s.serve(conn)
	}
}

func portOf(addr string) string { return addr[strings.LastIndexByte(addr, ':')+1:] }

func (s *stub) serve(conn net.Conn) {
	defer conn.Close()
	buffers := s.peers.Get().(*client)
	defer s.peers.Put(buffers)
	buffers.reader.Reset(conn)
	for {
		h, err := readHead(&buffers.reader)
		if err != nil || s.answer(conn, h, buffers) != nil || h.close {
			return
		}
	}
}

func (s *stub) answer(conn net.Conn, h head, buffers *client) error {
	var reply []byte
	switch size, isDownload := strings.CutPrefix(h.line, "GET /artifacts/"); {
	case strings.HasPrefix(h.line, "POST /rpc"):
		buffers.body.Reset()
		if _, err := h.copyBody(&buffers.body, &buffers.reader); err != nil {
			return err
		}
		reply = s.command(buffers.body.Bytes())
	case strings.HasPrefix(h.line, "POST /upload"):
		n, err := h.copyBody(drain{io.Discard}, &buffers.reader)
		if err != nil {
			return err
		}
		// The id is the size, which an install then reports.
		reply = okJSON(fmt.Appendf(nil, `{"ok":true,"uploadId":"%d"}`, n))
	case isDownload:
		n, _ := strconv.ParseInt(strings.Fields(size)[0], 10, 64)
		if _, err := conn.Write(okHead("application/octet-stream", n)); err != nil {
			return err
		}
		return writeNoise(conn, n)
	default:
		reply = okJSON([]byte(`{"ok":true}`))
	}
	_, err := conn.Write(reply)
	return err
}

func (s *stub) command(request []byte) []byte {
	command := gjson.GetBytes(request, "params.command").Str
	argument := "params.positionals.0"
	if command == "install" {
		argument = "params.meta.uploadedArtifactId"
	}
	key := [2]string{command, gjson.GetBytes(request, argument).Str}
	reply, known := s.replies.Load(key)
	if !known {
		size, _ := strconv.Atoi(key[1])
		reply = stubReply(command, size)
		s.replies.Store(key, reply)
	}
	return reply.([]byte)
}

// stubData is the result of a command whose argument is a size.
func stubData(command string, size int) []byte {
	switch command {
	case "devices":
		return []byte(stubDevices)
	case "snapshot":
		return snapshotData(size)
	case "install":
		return fmt.Appendf(nil, `{"installedBytes":%d}`, size)
	}
	return []byte(tapData)
}

func stubReply(command string, size int) []byte {
	envelope := fmt.Appendf(nil, `{"jsonrpc":"2.0","id":"1","result":{"ok":true,"data":%s}}`, stubData(command, size))
	if command != "wait" {
		return okJSON(envelope)
	}
	// Each line of progress is its own chunk, as the daemon writes them.
	reply := bytes.NewBufferString("HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\nTransfer-Encoding: chunked\r\n\r\n")
	chunks := httputil.NewChunkedWriter(reply)
	for line := range bytes.Lines(fmt.Appendf(progressLines(size), `{"type":"response","response":%s}`+"\n", envelope)) {
		_, _ = chunks.Write(line)
	}
	_ = chunks.Close()
	return append(reply.Bytes(), "\r\n"...)
}

func okHead(contentType string, length int64) []byte {
	return fmt.Appendf(nil, "HTTP/1.1 200 OK\r\nContent-Type: %s\r\nContent-Length: %d\r\n\r\n", contentType, length)
}

func okJSON(body []byte) []byte { return append(okHead("application/json", int64(len(body))), body...) }
