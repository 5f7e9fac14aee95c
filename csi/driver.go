// The driver's settings, its locks and the identity service.

package main

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

const (
	driverName  = "ringway"
	topologyKey = "ringway/node"
)

type driver struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedControllerServer
	csi.UnimplementedNodeServer

	node, store string
	daemon      daemon
	kata        kata
	toolRuns    atomic.Uint32
	busy        sync.Map // the ids that calls are working on
}

// claim keeps other calls off a volume or a snapshot, until release is called. The specification
// has them refused, and the caller try again.
func (d *driver) claim(id string) (release func(), err error) {
	if id == "" {
		return nil, invalid("the id is missing")
	}
	if _, taken := d.busy.LoadOrStore(id, true); taken {
		return nil, status.Errorf(codes.Aborted, "another call is working on %s", id)
	}
	return func() { d.busy.Delete(id) }, nil
}

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

func (d *driver) topology() *csi.Topology {
	return &csi.Topology{Segments: map[string]string{topologyKey: d.node}}
}

// checkCapabilities admits ext4 for one pod. Raw block volumes cannot work, because the kubelet
// would open the device on the host.
func checkCapabilities(capabilities ...*csi.VolumeCapability) error {
	if len(capabilities) == 0 {
		return invalid("the volume capabilities are missing")
	}
	for _, each := range capabilities {
		if each.GetMount() == nil {
			return invalid("the volume capability must be given, with volumeMode Filesystem")
		}
		if kind := each.GetMount().FsType; kind != "" && kind != fileSystem {
			return invalid("the file system must be %s, not %q", fileSystem, kind)
		}
		switch mode := each.GetAccessMode().GetMode(); mode {
		case csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER,
			csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER,
			csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY:
		default:
			return invalid("the access mode %v is not served: a volume is for one pod at a time", mode)
		}
	}
	return nil
}

func (d *driver) GetPluginInfo(
	context.Context, *csi.GetPluginInfoRequest,
) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: driverName, VendorVersion: version}, nil
}

func (d *driver) GetPluginCapabilities(
	context.Context, *csi.GetPluginCapabilitiesRequest,
) (*csi.GetPluginCapabilitiesResponse, error) {
	service := func(kind csi.PluginCapability_Service_Type) *csi.PluginCapability {
		return &csi.PluginCapability{
			Type: &csi.PluginCapability_Service_{Service: &csi.PluginCapability_Service{Type: kind}},
		}
	}
	// A driver that expands only on the node must say ONLINE, since that call follows a publication.
	expansion := &csi.PluginCapability_VolumeExpansion{Type: csi.PluginCapability_VolumeExpansion_ONLINE}
	return &csi.GetPluginCapabilitiesResponse{Capabilities: []*csi.PluginCapability{
		service(csi.PluginCapability_Service_CONTROLLER_SERVICE),
		service(csi.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS),
		{Type: &csi.PluginCapability_VolumeExpansion_{VolumeExpansion: expansion}},
	}}, nil
}

func (d *driver) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{Ready: wrapperspb.Bool(d.daemon.do("spdk_get_version", nil) == nil)}, nil
}
