// The controller service's calls about volumes.

package main

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// What a StorageClass and the provisioner say of a new volume.
type class struct {
	store, limitGroup string
	namespace         string
}

func (d *driver) readClass(parameters map[string]string) (class, error) {
	for key := range parameters {
		if key != "store" && key != "limitGroup" && !strings.HasPrefix(key, "csi.storage.k8s.io/") {
			return class{}, invalid("the parameter %q is not known; there are store and limitGroup", key)
		}
	}
	c := class{
		store:      cmp.Or(parameters["store"], d.store),
		limitGroup: parameters["limitGroup"],
		namespace:  parameters["csi.storage.k8s.io/pvc/namespace"],
	}
	if c.store == "" {
		return c, invalid("give the StorageClass the parameter store, or the driver --store")
	}
	return c, nil
}

func (d *driver) isHere(place *csi.Topology) bool {
	return place.GetSegments()[topologyKey] == d.node
}

func (d *driver) describeVolume(v *volume, source *csi.VolumeContentSource) *csi.Volume {
	return &csi.Volume{
		VolumeId:           v.ID,
		CapacityBytes:      v.Size,
		ContentSource:      source,
		AccessibleTopology: []*csi.Topology{d.topology()},
	}
}

// sourceOf returns empty strings for a volume that starts blank.
func sourceOf(source *csi.VolumeContentSource) (kind, id string) {
	switch {
	case source.GetSnapshot() != nil:
		return kindSnapshot, source.GetSnapshot().SnapshotId
	case source.GetVolume() != nil:
		return kindVolume, source.GetVolume().VolumeId
	}
	return "", ""
}

// clone makes a volume of the source's size. A clone of a volume goes by way of a snapshot.
func (d *driver) clone(req *csi.CreateVolumeRequest, id string, c class, labels params) error {
	kind, sourceID := sourceOf(req.VolumeContentSource)
	release, err := d.claim(sourceID)
	if err != nil {
		return err
	}
	defer release()
	source, err := d.find(kind, sourceID)
	if err != nil {
		return err
	}
	if source.Store.Name != c.store {
		return invalid("%s %s is in store %q, and cannot be cloned into %q", kind, sourceID, source.Store.Name, c.store)
	}
	size, err := sizeFor(req.CapacityRange, source.Size)
	if err != nil {
		return err
	}
	labels[labelSize], labels[labelSource] = strconv.FormatInt(size, 10), sourceID
	if todo := source.Labels[labelTodo]; todo != "" {
		labels[labelTodo] = todo
	}
	if kind == kindVolume {
		// One that an earlier try has left may be older than the source's labels.
		aside := idFor("clone", id)
		if err := d.dropAside(aside); err != nil {
			return err
		}
		if err := d.undoGrowth(source); err != nil {
			return err
		}
		if err := d.snapshotAside(sourceID, aside); err != nil {
			return err
		}
		defer d.dropAside(aside) // the caller tries again, if the clone was made
		sourceID = aside
	}
	return d.daemon.do("bdev_lvol_clone", params{
		"snapshot_name": sourceID, "clone_name": nameFor(req.Name, id), "lvol_uuid": id, "labels": labels,
	})
}

func (d *driver) create(req *csi.CreateVolumeRequest, id string, c class) error {
	labels := params{labelKind: kindVolume}
	if c.namespace != "" {
		labels["tenant"] = c.namespace
	}
	if req.VolumeContentSource != nil {
		return d.clone(req, id, c, labels)
	}
	size, err := sizeFor(req.CapacityRange, 0)
	if err != nil {
		return err
	}
	labels[labelSize], labels[labelTodo] = strconv.FormatInt(size, 10), todoFormat
	return d.daemon.do("bdev_lvol_create", params{
		"lvs_name": c.store, "lvol_name": nameFor(req.Name, id), "lvol_uuid": id, "labels": labels,
		"size_in_mib": size / mib, "thin_provision": true,
	})
}

// complete does the steps after a volume's creation, which a crash may have cut off.
func (d *driver) complete(v *volume, req *csi.CreateVolumeRequest, c class) error {
	_, sourceID := sourceOf(req.VolumeContentSource)
	size, err := strconv.ParseInt(v.Labels[labelSize], 10, 64)
	limit := cmp.Or(req.CapacityRange.GetLimitBytes(), maximumBytes)
	if err != nil || v.Labels[labelSource] != sourceID || v.Store.Name != c.store ||
		size < req.CapacityRange.GetRequiredBytes() || size > limit {
		return status.Errorf(codes.AlreadyExists, "volume %q exists with another size, source or store", req.Name)
	}
	if err := d.dropAside(idFor("clone", v.ID)); err != nil {
		return err
	}
	if err := d.grow(v, size); err != nil || c.limitGroup == "" {
		return err
	}
	return d.daemon.do("bdev_set_qos_limit", params{"name": v.ID, "group": c.limitGroup})
}

func (d *driver) CreateVolume(
	_ context.Context, req *csi.CreateVolumeRequest,
) (*csi.CreateVolumeResponse, error) {
	if req.Name == "" {
		return nil, invalid("the volume's name is missing")
	}
	if err := checkCapabilities(req.VolumeCapabilities...); err != nil {
		return nil, err
	}
	c, err := d.readClass(req.Parameters)
	if err != nil {
		return nil, err
	}
	if places := req.AccessibilityRequirements.GetRequisite(); len(places) > 0 && !slices.ContainsFunc(places, d.isHere) {
		return nil, status.Errorf(codes.ResourceExhausted, "this driver makes volumes only on node %s", d.node)
	}
	id := idFor(kindVolume, req.Name)
	release, err := d.claim(id)
	if err != nil {
		return nil, err
	}
	defer release()

	v, err := d.lookUp(kindVolume, id)
	isNew := v == nil && err == nil
	if isNew {
		if err = d.create(req, id, c); err == nil {
			v, err = d.find(kindVolume, id)
		}
	}
	if err != nil {
		return nil, err
	}
	if err := d.complete(v, req, c); err != nil {
		// Kubernetes takes a refusal to mean that there is no volume, and would never delete it.
		if isNew && d.remove(kindVolume, id) != nil {
			err = status.Errorf(codes.Unavailable, "volume %q is not finished: %v", req.Name, err)
		}
		return nil, err
	}
	return &csi.CreateVolumeResponse{Volume: d.describeVolume(v, req.VolumeContentSource)}, nil
}

func (d *driver) DeleteVolume(
	_ context.Context, req *csi.DeleteVolumeRequest,
) (*csi.DeleteVolumeResponse, error) {
	release, err := d.claim(req.VolumeId)
	if err != nil {
		return nil, err
	}
	defer release()
	v, err := d.lookUp(kindVolume, req.VolumeId)
	if err != nil {
		return nil, err
	}
	if v != nil {
		if err := d.checkUnpublished(v.ID, ""); err != nil {
			return nil, err
		}
		if err := d.unserve(v.ID); err != nil {
			return nil, err
		}
		for _, purpose := range []string{"clone", todoGrow} {
			if err := d.dropAside(idFor(purpose, v.ID)); err != nil {
				return nil, err
			}
		}
	}
	return &csi.DeleteVolumeResponse{}, d.remove(kindVolume, req.VolumeId)
}

func (d *driver) ValidateVolumeCapabilities(
	_ context.Context, req *csi.ValidateVolumeCapabilitiesRequest,
) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if req.VolumeId == "" || len(req.VolumeCapabilities) == 0 {
		return nil, invalid("the volume's id or capabilities are missing")
	}
	if _, err := d.find(kindVolume, req.VolumeId); err != nil {
		return nil, err
	}
	if err := checkCapabilities(req.VolumeCapabilities...); err != nil {
		return &csi.ValidateVolumeCapabilitiesResponse{Message: status.Convert(err).Message()}, nil
	}
	return &csi.ValidateVolumeCapabilitiesResponse{
		Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: req.VolumeCapabilities},
	}, nil
}

func (d *driver) ListVolumes(
	_ context.Context, req *csi.ListVolumesRequest,
) (*csi.ListVolumesResponse, error) {
	all, err := d.list(kindVolume)
	if err != nil {
		return nil, err
	}
	some, next, err := page(all, req.StartingToken, req.MaxEntries)
	reply := &csi.ListVolumesResponse{NextToken: next}
	for _, v := range some {
		reply.Entries = append(reply.Entries, &csi.ListVolumesResponse_Entry{Volume: d.describeVolume(v, nil)})
	}
	return reply, err
}

func (d *driver) GetCapacity(
	_ context.Context, req *csi.GetCapacityRequest,
) (*csi.GetCapacityResponse, error) {
	c, err := d.readClass(req.Parameters)
	if err != nil || (req.AccessibleTopology != nil && !d.isHere(req.AccessibleTopology)) {
		return &csi.GetCapacityResponse{}, err
	}
	var stores []struct {
		Name        string
		Free        int64 `json:"free_clusters"`
		ClusterSize int64 `json:"cluster_size"`
	}
	err = d.daemon.ask("bdev_lvol_get_lvstores", nil, &stores)
	reply := &csi.GetCapacityResponse{}
	for _, store := range stores {
		if store.Name == c.store {
			reply.AvailableCapacity = store.Free * store.ClusterSize
		}
	}
	return reply, err
}

func (d *driver) ControllerGetCapabilities(
	context.Context, *csi.ControllerGetCapabilitiesRequest,
) (*csi.ControllerGetCapabilitiesResponse, error) {
	reply := &csi.ControllerGetCapabilitiesResponse{}
	for _, kind := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
		csi.ControllerServiceCapability_RPC_GET_CAPACITY,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
	} {
		reply.Capabilities = append(reply.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: kind}},
		})
	}
	return reply, nil
}
