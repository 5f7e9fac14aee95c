// The files by which Kata learns that a mount is a disk.
//
// For each mount of a container, both of Kata's runtimes look for a description under the mount's
// source path. The Rust runtime takes a socket from that. The Go runtime takes only a block device,
// so there it names a node that stands for no device of the host: the major number says vhost-user-blk,
// and a socket with the node's name is in the folder beside it.

package main

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	descriptionFile = "mountInfo.json"
	vhostUserMajor  = 241
	// Linux may give that major to a real driver too, whose minors start at 0.
	firstMinor = 1 << 19
)

type kata struct {
	folder       string
	takesSockets bool
	minors       sync.Mutex
}

type description struct {
	Type     string            `json:"volume-type"`
	Device   string            `json:"device"`
	FsType   string            `json:"fstype"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Options  []string          `json:"options,omitempty"`
}

func (k *kata) descriptions() string {
	return filepath.Join(k.folder, "shared/direct-volumes")
}

func (k *kata) folderOf(target string) string {
	return filepath.Join(k.descriptions(), base64.URLEncoding.EncodeToString([]byte(target)))
}

func (k *kata) inStore(part, disk string) string {
	return filepath.Join(k.folder, "vhost-user/block", part, disk)
}

func ignoreAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// publication returns where a disk is published and how, or an empty target.
func (k *kata) publication(disk string) (target string, found description, err error) {
	entries, err := os.ReadDir(k.descriptions())
	for _, entry := range entries {
		var each description
		text, _ := os.ReadFile(filepath.Join(k.descriptions(), entry.Name(), descriptionFile))
		if json.Unmarshal(text, &each) == nil && filepath.Base(each.Device) == disk {
			path, err := base64.URLEncoding.DecodeString(entry.Name())
			return string(path), each, err
		}
	}
	return "", found, ignoreAbsent(err)
}

func (k *kata) makeNode(path string) error {
	k.minors.Lock()
	defer k.minors.Unlock()
	entries, err := os.ReadDir(filepath.Dir(path))
	if err != nil {
		return err
	}
	taken := map[uint64]bool{}
	for _, entry := range entries {
		var status unix.Stat_t
		if entry.Name() == filepath.Base(path) {
			return nil
		}
		if unix.Stat(filepath.Join(filepath.Dir(path), entry.Name()), &status) == nil {
			taken[status.Rdev] = true
		}
	}
	for minor := uint32(firstMinor); ; minor++ {
		number := unix.Mkdev(vhostUserMajor, minor)
		_, err := os.Stat(fmt.Sprintf("/sys/dev/block/%d:%d", vhostUserMajor, minor))
		if !taken[number] && err != nil {
			return os.NewSyscallError("mknod", unix.Mknod(path, unix.S_IFBLK, int(number)))
		}
	}
}

// link puts a disk into the vhost-user store, and returns its node. The socket itself stays in the
// daemon's folder, which is there after a reboot and has the disk's permissions.
func (k *kata) link(disk, socket string) (string, error) {
	link, node := k.inStore("sockets", disk), k.inStore("devices", disk)
	if err := errors.Join(os.MkdirAll(filepath.Dir(link), 0o700), os.MkdirAll(filepath.Dir(node), 0o700),
		ignoreAbsent(os.Remove(link))); err != nil {
		return "", err
	}
	if err := os.Symlink(socket, link); err != nil {
		return "", err
	}
	return node, k.makeNode(node)
}

// publish describes a disk to Kata. It fills in the type and the device.
func (k *kata) publish(target, disk, socket string, wanted description) (err error) {
	wanted.Type, wanted.Device = "spdkvol", socket
	if !k.takesSockets {
		wanted.Type = "block"
		if wanted.Device, err = k.link(disk, socket); err != nil {
			return err
		}
	}
	text, err := json.Marshal(wanted)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(k.folderOf(target), 0o700); err != nil {
		return err
	}
	// Kata passes over a description that it cannot read, so it never gets half of one.
	path := filepath.Join(k.folderOf(target), descriptionFile)
	if err := os.WriteFile(path+".new", text, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func (k *kata) unlink(disk string) error {
	k.minors.Lock()
	defer k.minors.Unlock()
	return errors.Join(ignoreAbsent(os.Remove(k.inStore("devices", disk))),
		ignoreAbsent(os.Remove(k.inStore("sockets", disk))))
}

func isMountPoint(path string) bool {
	var own, parent unix.Stat_t
	return unix.Lstat(path, &own) == nil && unix.Stat(filepath.Dir(path), &parent) == nil && own.Dev != parent.Dev
}

// seal makes target an empty folder that cannot be written. A pod that is not under Kata gets that
// folder, and would otherwise fill it with data that is in no volume.
func seal(target string) error {
	if err := os.MkdirAll(target, 0o750); err != nil || isMountPoint(target) {
		return err
	}
	flags := uintptr(unix.MS_RDONLY | unix.MS_NODEV | unix.MS_NOSUID | unix.MS_NOEXEC)
	return os.NewSyscallError("mount", unix.Mount("ringway-needs-kata", target, "tmpfs", flags, "size=4k,mode=0"))
}

func unseal(target string) error {
	if isMountPoint(target) {
		if err := unix.Unmount(target, unix.UMOUNT_NOFOLLOW); err != nil {
			return os.NewSyscallError("umount", err)
		}
	}
	return ignoreAbsent(os.Remove(target))
}
