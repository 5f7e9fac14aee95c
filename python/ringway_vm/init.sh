# The guest's first process, which initramfs.py makes a script of busybox's shell.
# It sets the system up, then serves agent.py on a virtio serial port.
# If it exits, the kernel panics, and the host reports the console.
set -e
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root

/bin/busybox --install -s /bin
mkdir -p /dev /proc /sys /tmp /mnt /sbin /jobs /host /lower /upper
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
for online in /sys/devices/system/cpu/cpu[1-9]*/online; do
	[ ! -e "$online" ] || echo 1 >"$online"
done
. /etc/settings
. /etc/load-modules

# Makes /host the host's root under a layer of RAM, so that the guest can write anywhere.
mount_host() {
	local options=trans=virtio,version=9p2000.L,msize=512000 modules=/lib/modules/$(uname -r)

	mount -t 9p -o "$options,ro,cache=loose" root /lower
	mount -t tmpfs upper /upper
	mkdir /upper/files /upper/work
	mount -t overlay -o lowerdir=/lower,upperdir=/upper/files,workdir=/upper/work root /host
	mkdir -p /host/shared "/host$modules"
	mount -t 9p -o "$options" shared /host/shared
	mount -o bind "/lower$host_modules" "/host$modules"
	for folder in dev proc sys; do
		mount -o bind /$folder /host/$folder
	done
	mkdir /host/dev/shm
	mount -t tmpfs shm /host/dev/shm
	# The kernel runs this when it wants a module.
	printf '#!/bin/sh\nexec chroot /host /sbin/modprobe "$@"\n' >/sbin/modprobe
	chmod +x /sbin/modprobe
}

shell=/bin/sh
if [ -n "$host_modules" ]; then
	mount_host
	shell="chroot /host /bin/bash"
fi
ln -s /proc/self/fd /dev/fd
ip link set lo up

until port=$(grep -lx ringway.agent /sys/class/virtio-ports/*/name 2>/dev/null); do
	sleep 0.01
done
port=${port%/name}
exec 3<>"/dev/${port##*/}"

# Descriptor 4 holds one token. The job that has it may write to the port.
mkfifo /jobs/token
exec 4<>/jobs/token
echo >&4

run_job() {
	local job=/jobs/$1 status=0

	setsid $shell -e -o pipefail -c "$(printf %b "$2")" \
		</dev/null >"$job.out" 2>"$job.err" 3>&- 4>&- &
	echo $! >"$job.pid"
	wait $! || status=$?
	read -r _ <&4
	{
		printf 'done %s %s ' "$1" $status
		[ ! -s "$job.out" ] || base64 -w 0 "$job.out"
		printf ' '
		[ ! -s "$job.err" ] || base64 -w 0 "$job.err"
		echo
	} >&3
	echo >&4
	rm "$job".*
}

signal_job() {
	# The job may not have started yet, or may be over.
	while [ -e "/jobs/$1.pid" ] && [ ! -s "/jobs/$1.pid" ]; do
		sleep 0.01
	done
	read -r pid <"/jobs/$1.pid" && { kill "-$2" "-$pid" || kill "-$2" "$pid"; }
}

set +e
echo ready >&3
while :; do
	# The port reads as empty while the host is away, as in a migration.
	read -r verb id argument <&3 || { sleep 0.1 && continue; }
	case $verb in
	run)
		: >"/jobs/$id.pid"
		run_job "$id" "$argument" &
		;;
	signal) signal_job "$id" "$argument" 2>/dev/null ;;
	reboot) sync && reboot -f ;;
	esac
done
