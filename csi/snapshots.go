// The controller service's calls about snapshots.

package main

import (
	"context"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
)

func describeSnapshot(s *volume) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId:     s.ID,
		SourceVolumeId: s.Labels[labelSource],
		SizeBytes:      s.Size,
		CreationTime:   timestamppb.New(time.Unix(s.Created, 0)),
		ReadyToUse:     true,
	}
}

func (d *driver) takeSnapshot(req *csi.CreateSnapshotRequest, id string) (*volume, error) {
	source, err := d.find(kindVolume, req.SourceVolumeId)
	if err != nil {
		return nil, err
	}
	if err := d.undoGrowth(source); err != nil {
		return nil, err
	}
	// It inherits the other labels, so a clone will know what its file system still needs.
	if err := d.daemon.do("bdev_lvol_snapshot", params{
		"lvol_name": source.ID, "snapshot_name": nameFor(req.Name, id), "lvol_uuid": id,
		"labels": params{labelKind: kindSnapshot, labelSource: source.ID},
	}); err != nil {
		return nil, err
	}
	return d.find(kindSnapshot, id)
}

func (d *driver) CreateSnapshot(
	_ context.Context, req *csi.CreateSnapshotRequest,
) (*csi.CreateSnapshotResponse, error) {
	if req.Name == "" {
		return nil, invalid("the snapshot's name is missing")
	}
	release, err := d.claim(req.SourceVolumeId)
	if err != nil {
		return nil, err
	}
	defer release()
	id := idFor(kindSnapshot, req.Name)
	snapshot, err := d.lookUp(kindSnapshot, id)
	if snapshot == nil && err == nil {
		snapshot, err = d.takeSnapshot(req, id)
	}
	if err != nil {
		return nil, err
	}
	if snapshot.Labels[labelSource] != req.SourceVolumeId {
		return nil, status.Errorf(codes.AlreadyExists, "snapshot %q is of another volume", req.Name)
	}
	return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, nil
}

func (d *driver) DeleteSnapshot(
	_ context.Context, req *csi.DeleteSnapshotRequest,
) (*csi.DeleteSnapshotResponse, error) {
	release, err := d.claim(req.SnapshotId)
	if err != nil {
		return nil, err
	}
	defer release()
	return &csi.DeleteSnapshotResponse{}, d.remove(kindSnapshot, req.SnapshotId)
}

func (d *driver) ListSnapshots(
	_ context.Context, req *csi.ListSnapshotsRequest,
) (*csi.ListSnapshotsResponse, error) {
	all, err := d.list(kindSnapshot)
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(s *volume) bool {
		return (req.SnapshotId != "" && s.ID != req.SnapshotId) ||
			(req.SourceVolumeId != "" && s.Labels[labelSource] != req.SourceVolumeId)
	})
	some, next, err := page(all, req.StartingToken, req.MaxEntries)
	reply := &csi.ListSnapshotsResponse{NextToken: next}
	for _, s := range some {
		reply.Entries = append(reply.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: describeSnapshot(s)})
	}
	return reply, err
}
