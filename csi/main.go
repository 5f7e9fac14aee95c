// Command ringway-csi is a CSI driver that gives Ringway's volumes to pods under Kata Containers.
//
// One runs on each node, beside the daemon. It keeps no state of its own: what it must remember is
// in the labels of volumes, and in the files that Kata reads. docs/kubernetes.md is its manual.
package main

import (
	"context"
	"flag"
	"fmt"
	"io/fs"
	"log"
	"net"
	"os"
	"os/signal"
	"path"
	"strings"
	"syscall"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
)

// version is set by the linker.
var version = "unknown"

// listen replaces a socket that a dead process has left, and nothing else.
func listen(socket string) (net.Listener, error) {
	if err := os.MkdirAll(path.Dir(socket), 0o700); err != nil {
		return nil, err
	}
	if other, err := net.Dial("unix", socket); err == nil {
		other.Close()
		return nil, fmt.Errorf("another driver listens on %s", socket)
	}
	if info, err := os.Lstat(socket); err == nil && info.Mode().Type() == fs.ModeSocket {
		os.Remove(socket)
	}
	return net.Listen("unix", socket)
}

func logFailure(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	reply, err := handler(ctx, request)
	if err != nil {
		log.Printf("%s: %v", path.Base(info.FullMethod), err)
	}
	return reply, err
}

func run() error {
	host, err := os.Hostname()
	if err != nil {
		return err
	}
	var d driver
	endpoint := flag.String("endpoint", "/var/lib/kubelet/plugins/ringway/csi.sock", "the socket to serve on")
	hypervisor := flag.String("hypervisor", "qemu", "Kata's: qemu (in its Go runtime) or dragonball")
	flag.StringVar(&d.node, "node", strings.ToLower(host), "this node's name in Kubernetes")
	flag.StringVar(&d.store, "store", "", "the store for a StorageClass that names none")
	flag.StringVar(&d.daemon.socket, "rpc-socket", "/run/ringway/rpc.sock", "the daemon's RPC socket")
	flag.StringVar(&d.kata.folder, "kata-dir", "/run/kata-containers", "Kata's folder")
	flag.Parse()
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flag.Arg(0))
	}
	if *hypervisor != "qemu" && *hypervisor != "dragonball" {
		return fmt.Errorf("--hypervisor is qemu or dragonball, not %q", *hypervisor)
	}
	d.kata.takesSockets = *hypervisor == "dragonball"

	syscall.Umask(0o077)
	listener, err := listen(strings.TrimPrefix(*endpoint, "unix://"))
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(logFailure))
	csi.RegisterIdentityServer(server, &d)
	csi.RegisterControllerServer(server, &d)
	csi.RegisterNodeServer(server, &d)
	stop, _ := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(stop, server.GracefulStop)
	log.Printf("ringway-csi %s serves node %s on %s", version, d.node, listener.Addr())
	return server.Serve(listener)
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}
