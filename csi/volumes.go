// The daemon's volumes, as the driver sees them.

package main

import (
	"cmp"
	"regexp"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	mib          = 1 << 20
	defaultBytes = 1 << 30
	minimumBytes = 16 * mib // room for a journal
	maximumBytes = 1 << 60
)

// The driver's labels. It touches no volume that lacks labelKind.
const (
	labelKind   = "csi/kind"   // kindVolume, kindSnapshot or kindScratch
	labelSource = "csi/source" // the id of what it was made from
	labelSize   = "csi/size"   // the bytes that a volume was created with
	labelTodo   = "csi/todo"   // todoFormat or todoGrow, while its file system is not ready

	kindVolume   = "volume"
	kindSnapshot = "snapshot"
	kindScratch  = "scratch"

	todoFormat = "format"
	todoGrow   = "grow"
)

type volume struct {
	ID       string `json:"uuid"`
	Size     int64
	Created  int64
	ReadOnly bool `json:"is_read_only"`
	Labels   map[string]string
	Store    struct{ Name string } `json:"lvs"`
}

// An operator's snapshot of a volume has that volume's labels, and is none of the driver's.
func (v *volume) is(kind string) bool {
	return v.Labels[labelKind] == kind && v.ReadOnly == (kind != kindVolume)
}

// idFor makes the same UUID for each try of a request, so the daemon can tell a repeat.
func idFor(purpose, name string) string {
	return uuid.NewSHA1(uuid.NameSpaceURL, []byte("ringway-csi:"+purpose+":"+name)).String()
}

var plainName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)

// nameFor keeps a name such as Kubernetes gives, so that operators can find the volume.
func nameFor(name, id string) string {
	if plainName.MatchString(name) {
		return name
	}
	return "csi-" + id
}

// list returns those of one kind, in order of their ids.
func (d *driver) list(kind string) ([]*volume, error) {
	var all []*volume
	err := d.daemon.ask("bdev_lvol_get_lvols", nil, &all)
	all = slices.DeleteFunc(all, func(v *volume) bool { return !v.is(kind) })
	slices.SortFunc(all, func(a, b *volume) int { return cmp.Compare(a.ID, b.ID) })
	return all, err
}

// lookUp returns nil if there is none.
func (d *driver) lookUp(kind, id string) (*volume, error) {
	all, err := d.list(kind)
	if at := slices.IndexFunc(all, func(v *volume) bool { return v.ID == id }); at >= 0 {
		return all[at], nil
	}
	return nil, err
}

func (d *driver) find(kind, id string) (*volume, error) {
	v, err := d.lookUp(kind, id)
	if v == nil && err == nil {
		err = status.Errorf(codes.NotFound, "no open store of node %s has the %s %s", d.node, kind, id)
	}
	return v, err
}

// remove succeeds if there is no such thing, but not while it could be in a store that is away.
func (d *driver) remove(kind, id string) error {
	var all []*volume
	if err := d.daemon.ask("bdev_lvol_get_lvols", nil, &all); err != nil {
		return err
	}
	isOthers := func(v *volume) bool { return v.ID == id && !v.is(kind) }
	if parsed, err := uuid.Parse(id); err != nil || parsed.String() != id || slices.ContainsFunc(all, isOthers) {
		return nil
	}
	return d.daemon.do("bdev_lvol_delete", params{"name": id, "missing_ok": true})
}

// snapshotAside takes a snapshot for the driver's own brief use. A repeat finds the first.
func (d *driver) snapshotAside(of, id string) error {
	return d.daemon.do("bdev_lvol_snapshot", params{
		"lvol_name": of, "snapshot_name": "csi-scratch-" + id, "lvol_uuid": id,
		"labels": params{labelKind: kindScratch},
	})
}

// dropAside deletes such a snapshot, if it is in an open store.
func (d *driver) dropAside(id string) error {
	if err := d.daemon.do("bdev_lvol_delete", params{"name": id}); !hasReason(err, "not_found") {
		return err
	}
	return nil
}

// sizeFor chooses whole MiB within the range, and no less than atLeast.
func sizeFor(wanted *csi.CapacityRange, atLeast int64) (int64, error) {
	required, limit := wanted.GetRequiredBytes(), wanted.GetLimitBytes()
	if required < 0 || limit < 0 {
		return 0, invalid("a capacity cannot be negative")
	}
	size := (min(max(required, atLeast, minimumBytes), maximumBytes) + mib - 1) / mib * mib
	if required == 0 && atLeast == 0 {
		size = max(size, min(defaultBytes, cmp.Or(limit, defaultBytes))/mib*mib)
	}
	if size < required || (limit > 0 && size > limit) {
		return 0, status.Errorf(codes.OutOfRange,
			"no size from %d to %d bytes will do: it must be whole MiB, and at least %d bytes",
			required, limit, max(atLeast, minimumBytes))
	}
	return size, nil
}

// grow marks the file system first, so that a crash cannot leave it too small and forgotten.
func (d *driver) grow(v *volume, size int64) error {
	if v.Size >= size {
		return nil
	}
	if v.Labels[labelTodo] == "" {
		if err := d.setTodo(v, todoGrow); err != nil {
			return err
		}
	}
	if err := d.daemon.do("bdev_lvol_resize", params{"name": v.ID, "size_in_mib": size / mib}); err != nil {
		return err
	}
	grown, err := d.find(kindVolume, v.ID) // the store rounds up to whole clusters
	if err == nil {
		*v = *grown
	}
	return err
}

// setTodo removes the label if todo is empty.
func (d *driver) setTodo(v *volume, todo string) error {
	var value any
	if todo != "" {
		value = todo
	}
	v.Labels[labelTodo] = todo
	return d.daemon.do("bdev_lvol_set_labels", params{"name": v.ID, "labels": params{labelTodo: value}})
}

// page returns up to limit of volumes from the token on, which is the id of the first.
func page(volumes []*volume, token string, limit int32) (some []*volume, next string, err error) {
	if limit < 0 {
		return nil, "", invalid("max_entries cannot be negative")
	}
	if token != "" && uuid.Validate(token) != nil {
		return nil, "", status.Errorf(codes.Aborted, "%q is not a token of this driver's", token)
	}
	some = slices.DeleteFunc(volumes, func(v *volume) bool { return v.ID < token })
	if limit > 0 && len(some) > int(limit) {
		return some[:limit], some[limit].ID, nil
	}
	return some, "", nil
}
