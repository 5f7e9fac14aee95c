// Makes and grows a volume's file system, which Kata expects to find ready.
//
// A tenant has written that file system, so the host's kernel never mounts it. The tools get the
// volume as a file, through an NBD export and FUSE, and run as a user who has nothing else.

package main

import (
	"bytes"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	fileSystem   = "ext4"
	mountTimeout = 30 * time.Second
	toolsFile    = "/proc/self/fd/3" // the first of a command's ExtraFiles
	// Each run has a user of its own, from a range that systemd and Kubernetes leave unused, so
	// that it cannot reach the volume of another run.
	firstToolUser = 0x70000000
	toolUsers     = 1 << 16
	outputKept    = 2000
)

// A tail keeps the end of what is written to it, since e2fsck can say a great deal.
type tail struct{ text []byte }

func (t *tail) Write(data []byte) (int, error) {
	t.text = append(t.text, data...)
	t.text = t.text[max(0, len(t.text)-outputKept):]
	return len(data), nil
}

// runTool takes an exit status up to worstStatus for success.
func (d *driver) runTool(file *os.File, worstStatus int, words ...string) error {
	var output tail
	user := firstToolUser + d.toolRuns.Add(1)%toolUsers
	tool := exec.Command(words[0], append(words[1:], toolsFile)...)
	tool.Dir, tool.Env, tool.ExtraFiles = "/", []string{"LC_ALL=C"}, []*os.File{file}
	tool.Stdout, tool.Stderr = &output, &output
	tool.SysProcAttr = &syscall.SysProcAttr{
		Credential: &syscall.Credential{Uid: user, Gid: user},
		Pdeathsig:  syscall.SIGKILL,
		// It has no network, and leaves no process behind.
		Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWIPC,
	}
	err := tool.Run()
	if status := tool.ProcessState.ExitCode(); status >= 0 && status <= worstStatus {
		return nil
	}
	return fmt.Errorf("%s: %w: %q", words[0], err, bytes.TrimSpace(output.text))
}

func awaitFile(path string, gone <-chan struct{}) (*os.File, error) {
	for deadline := time.Now().Add(mountTimeout); ; {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err == nil || time.Now().After(deadline) {
			return file, err
		}
		select {
		case <-gone:
			return nil, errors.New("it has ended")
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// withExport runs work on the export at socket, as a file, and makes its writes durable.
func withExport(socket string, work func(*os.File) error) error {
	folder, err := os.MkdirTemp("", "ringway-csi-")
	if err != nil {
		return err
	}
	defer os.Remove(folder)
	point := filepath.Join(folder, "mount")
	if err := os.Mkdir(point, 0o700); err != nil {
		return err
	}
	defer os.Remove(point)

	var output tail
	// An export takes only whole blocks, and the tools write single fields of a superblock.
	fuse := exec.Command("nbdfuse", "-o", "allow_other", filepath.Join(point, "disk"), "--command",
		"nbdkit", "-s", "--exit-with-parent", "--filter=blocksize", "nbd", "socket="+socket, "minblock=4096", "maxdata=1M")
	fuse.Stderr, fuse.SysProcAttr = &output, &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	if err := fuse.Start(); err != nil {
		return err
	}
	gone := make(chan struct{})
	go func() { fuse.Wait(); close(gone) }()
	stop := func() {
		unix.Unmount(point, unix.MNT_DETACH)
		fuse.Process.Kill()
		<-gone
	}
	file, err := awaitFile(filepath.Join(point, "disk"), gone)
	if err != nil {
		stop()
		return fmt.Errorf("nbdfuse: %w: %s", err, bytes.TrimSpace(output.text))
	}
	defer stop()
	return errors.Join(work(file), file.Sync(), file.Close())
}

// exportOf is beside the RPC socket, since the daemon can write there.
func (d *driver) exportOf(id string) string {
	return filepath.Join(filepath.Dir(d.daemon.socket), "csi-"+id+".nbd")
}

// dropExport also cuts off whatever a killed driver has left running.
func (d *driver) dropExport(id string) error {
	if err := d.daemon.do("nbd_export_delete", params{"socket": d.exportOf(id)}); !hasReason(err, "not_found") {
		return err
	}
	return nil
}

func (d *driver) withFile(v *volume, work func(*os.File) error) error {
	socket := d.exportOf(v.ID)
	if err := d.daemon.do("nbd_export_create", params{"bdev_name": v.ID, "socket": socket, "writable": true}); err != nil {
		return err
	}
	return errors.Join(withExport(socket, work), d.dropExport(v.ID))
}

// undoGrowth takes back a growth that has failed or was cut short. No VM gets a volume while its
// snapshot from before the growth is there, so the rollback loses nothing.
func (d *driver) undoGrowth(v *volume) error {
	if err := d.dropExport(v.ID); err != nil {
		return err
	}
	before, err := d.lookUp(kindScratch, idFor(todoGrow, v.ID))
	if before == nil {
		return err
	}
	if err := d.daemon.do("bdev_lvol_rollback", params{"name": v.ID, "snapshot_name": before.ID}); err != nil {
		return err
	}
	return d.dropAside(before.ID)
}

// errNotGrown leaves the file system as it was, and fit to use.
var errNotGrown = errors.New("its file system could not be grown")

// growFileSystem keeps a snapshot meanwhile, because resize2fs does not survive a crash.
func (d *driver) growFileSystem(v *volume) error {
	before := idFor(todoGrow, v.ID)
	if err := d.snapshotAside(v.ID, before); err != nil {
		return fmt.Errorf("%w: %w", errNotGrown, err)
	}
	err := d.withFile(v, func(file *os.File) error {
		// resize2fs insists on a check. The status 1 says that it has repaired something.
		if err := d.runTool(file, 1, "e2fsck", "-f", "-p"); err != nil {
			return err
		}
		return d.runTool(file, 0, "resize2fs")
	})
	if err == nil {
		return d.dropAside(before)
	}
	if undoErr := d.undoGrowth(v); undoErr != nil {
		return errors.Join(err, undoErr)
	}
	return fmt.Errorf("%w: %w", errNotGrown, err)
}

// prepare does what the volume's labelTodo asks for. No disk may be serving it.
func (d *driver) prepare(v *volume) error {
	todo := v.Labels[labelTodo]
	err := d.undoGrowth(v)
	switch {
	case err != nil || todo == "":
		return err
	case todo == todoFormat:
		err = d.withFile(v, func(file *os.File) error {
			return d.runTool(file, 0, "mke2fs", "-q", "-F", "-t", fileSystem, "-T", "default", "-m", "0",
				"-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1")
		})
	default:
		err = d.growFileSystem(v)
	}
	if err != nil {
		return fmt.Errorf("volume %s: %w", v.ID, err)
	}
	log.Printf("volume %s: %s done", v.ID, todo)
	return d.setTodo(v, "")
}
