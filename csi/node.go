// The node service: it serves a volume as a disk, and tells Kata of that.

package main

import (
	"context"
	"errors"
	"log"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const labelValueBytes = 128

type disk struct {
	Socket string
	Labels map[string]string
}

func diskOf(id string) string { return "csi-" + id }

// findDisk returns nil if no disk serves the volume.
func (d *driver) findDisk(id string) (*disk, error) {
	var disks []*disk
	err := d.daemon.ask("vhost_get_controllers", params{"name": diskOf(id)}, &disks)
	if err == nil && len(disks) == 1 {
		return disks[0], nil
	}
	if hasReason(err, "not_found") {
		return nil, nil
	}
	return nil, err
}

func (d *driver) serve(id string, readOnly bool, labels map[string]string) (*disk, error) {
	if err := d.daemon.do("vhost_create_blk_controller", params{
		"ctrlr": diskOf(id), "dev_name": id, "readonly": readOnly, "labels": labels, "exist_ok": true,
	}); err != nil {
		return nil, err
	}
	served, err := d.findDisk(id)
	if served == nil && err == nil {
		err = status.Errorf(codes.Aborted, "another program has just deleted disk %s", diskOf(id))
	}
	return served, err
}

// unserve is refused while a VM has the disk.
func (d *driver) unserve(id string) error {
	if err := d.daemon.do("vhost_delete_controller", params{"ctrlr": diskOf(id), "missing_ok": true}); err != nil {
		return err
	}
	return errors.Join(d.dropExport(id), d.kata.unlink(diskOf(id)))
}

// checkUnpublished refuses a volume that is published anywhere but at except.
func (d *driver) checkUnpublished(id, except string) error {
	target, _, err := d.kata.publication(diskOf(id))
	if target != "" && target != except {
		return status.Errorf(codes.FailedPrecondition, "volume %s is in use at %s, and is for one pod at a time", id, target)
	}
	return err
}

func (w description) isReadOnly() bool { return slices.Contains(w.Options, "ro") }

func describeMount(req *csi.NodePublishVolumeRequest) description {
	mount := req.VolumeCapability.GetMount()
	wanted := description{FsType: fileSystem, Options: slices.Clone(mount.MountFlags)}
	if req.Readonly || wanted.isReadOnly() ||
		req.VolumeCapability.AccessMode.Mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY {
		// A read-only disk cannot replay a journal, and without noload would then not mount.
		wanted.Options = append(wanted.Options, "ro", "noload")
	} else if mount.VolumeMountGroup != "" {
		wanted.Metadata = map[string]string{"fsGroup": mount.VolumeMountGroup, "fsGroupChangePolicy": "OnRootMismatch"}
	}
	return wanted
}

// podLabels names the VM for `ringway usage`.
func podLabels(about map[string]string) map[string]string {
	name := about["csi.storage.k8s.io/pod.name"]
	if name == "" {
		return nil
	}
	vm := about["csi.storage.k8s.io/pod.namespace"] + "/" + name
	return map[string]string{"vm": vm[:min(len(vm), labelValueBytes)]}
}

// diskFor leaves a disk that is published alone. Any other is left over, as after a reboot.
func (d *driver) diskFor(v *volume, req *csi.NodePublishVolumeRequest, wanted description) (*disk, error) {
	target, have, err := d.kata.publication(diskOf(v.ID))
	if err != nil {
		return nil, err
	}
	if target != "" {
		if !slices.Equal(have.Options, wanted.Options) || !maps.Equal(have.Metadata, wanted.Metadata) {
			return nil, status.Errorf(codes.AlreadyExists, "volume %s is published there with other options", v.ID)
		}
		if served, err := d.findDisk(v.ID); served != nil || err != nil {
			return served, err
		}
	}
	if err := d.unserve(v.ID); err != nil {
		return nil, err
	}
	if err := d.prepare(v); errors.Is(err, errNotGrown) {
		log.Printf("%v; the pod gets it as it was", err)
	} else if err != nil {
		return nil, err
	}
	return d.serve(v.ID, wanted.isReadOnly(), podLabels(req.VolumeContext))
}

func (d *driver) NodePublishVolume(
	_ context.Context, req *csi.NodePublishVolumeRequest,
) (*csi.NodePublishVolumeResponse, error) {
	if !filepath.IsAbs(req.TargetPath) {
		return nil, invalid("the target path must be given, and be absolute")
	}
	if err := checkCapabilities(req.VolumeCapability); err != nil {
		return nil, err
	}
	release, err := d.claim(req.VolumeId)
	if err != nil {
		return nil, err
	}
	defer release()
	v, err := d.find(kindVolume, req.VolumeId)
	if err != nil {
		return nil, err
	}
	if err := d.checkUnpublished(v.ID, req.TargetPath); err != nil {
		return nil, err
	}
	wanted := describeMount(req)
	served, err := d.diskFor(v, req, wanted)
	if err != nil {
		return nil, err
	}
	if err := seal(req.TargetPath); err != nil {
		return nil, err
	}
	return &csi.NodePublishVolumeResponse{}, d.kata.publish(req.TargetPath, diskOf(v.ID), served.Socket, wanted)
}

func (d *driver) NodeUnpublishVolume(
	_ context.Context, req *csi.NodeUnpublishVolumeRequest,
) (*csi.NodeUnpublishVolumeResponse, error) {
	if !filepath.IsAbs(req.TargetPath) {
		return nil, invalid("the target path must be given, and be absolute")
	}
	release, err := d.claim(req.VolumeId)
	if err != nil {
		return nil, err
	}
	defer release()
	if uuid.Validate(req.VolumeId) != nil {
		return nil, status.Errorf(codes.NotFound, "%q is not an id of this driver's", req.VolumeId)
	}
	// A pod that was refused the volume is cleaned up too, and must not take it from the one that has it.
	target, _, err := d.kata.publication(diskOf(req.VolumeId))
	if err == nil && (target == "" || target == req.TargetPath) {
		err = d.unserve(req.VolumeId)
	}
	if err == nil && target == req.TargetPath {
		err = os.RemoveAll(d.kata.folderOf(target))
	}
	if err != nil {
		return nil, err
	}
	return &csi.NodeUnpublishVolumeResponse{}, unseal(req.TargetPath)
}

// expand takes the disk away while it works. If it is cut short, the next call puts that back.
func (d *driver) expand(v *volume, size int64) error {
	target, have, err := d.kata.publication(diskOf(v.ID))
	if err != nil {
		return err
	}
	served, err := d.findDisk(v.ID)
	if err != nil || (served != nil && v.Size >= size && v.Labels[labelTodo] == "") {
		return err
	}
	var labels map[string]string
	if served != nil {
		labels = served.Labels
	}
	if err := d.unserve(v.ID); hasReason(err, "vm_connected") {
		return status.Errorf(codes.FailedPrecondition, "volume %s will grow when its pod is next created", v.ID)
	} else if err != nil {
		return err
	}
	failure := d.grow(v, size)
	err = d.prepare(v)
	if target == "" || (err != nil && !errors.Is(err, errNotGrown)) {
		return errors.Join(failure, err)
	}
	failure = errors.Join(failure, err)
	if served, err = d.serve(v.ID, have.isReadOnly(), labels); err == nil {
		err = d.kata.publish(target, diskOf(v.ID), served.Socket, have)
	}
	return errors.Join(failure, err)
}

func (d *driver) NodeExpandVolume(
	_ context.Context, req *csi.NodeExpandVolumeRequest,
) (*csi.NodeExpandVolumeResponse, error) {
	if req.VolumePath == "" {
		return nil, invalid("the volume's path is missing")
	}
	release, err := d.claim(req.VolumeId)
	if err != nil {
		return nil, err
	}
	defer release()
	v, err := d.find(kindVolume, req.VolumeId)
	if err != nil {
		return nil, err
	}
	size, err := sizeFor(req.CapacityRange, v.Size)
	if err == nil {
		err = d.expand(v, size)
	}
	return &csi.NodeExpandVolumeResponse{CapacityBytes: v.Size}, err
}

func (d *driver) NodeGetCapabilities(
	context.Context, *csi.NodeGetCapabilitiesRequest,
) (*csi.NodeGetCapabilitiesResponse, error) {
	reply := &csi.NodeGetCapabilitiesResponse{}
	// With VOLUME_MOUNT_GROUP the kubelet leaves fsGroup to us, and keeps off the sealed folder.
	for _, kind := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
		csi.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP,
	} {
		reply.Capabilities = append(reply.Capabilities, &csi.NodeServiceCapability{
			Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}},
		})
	}
	return reply, nil
}

func (d *driver) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: d.node, AccessibleTopology: d.topology()}, nil
}
