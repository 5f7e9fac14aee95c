/*
 * librados and librbd, which are loaded when the first disk needs them, so that the daemon runs on
 * hosts that lack them.
 */
#pragma once

#include "base/error.h"

#include <rbd/librbd.h>

// clang-format off
#define CEPH_FUNCTIONS(X)                                                                          \
    X(rados_create2) X(rados_conf_read_file) X(rados_conf_set) X(rados_connect) X(rados_shutdown)  \
    X(rados_get_instance_id) X(rados_ioctx_create) X(rados_ioctx_destroy) X(rados_stat)            \
    X(rados_lock_exclusive) X(rados_lock_shared) X(rados_unlock) X(rados_list_lockers)             \
    X(rados_break_lock) X(rados_blocklist_add) X(rados_wait_for_latest_osdmap)                     \
    X(rados_mon_command) X(rados_buffer_free) X(rbd_lock_release)                                  \
    X(rbd_open) X(rbd_open_read_only) X(rbd_close) X(rbd_get_id) X(rbd_get_size) X(rbd_resize2)    \
    X(rbd_config_image_list) X(rbd_config_image_list_cleanup)                                      \
    X(rbd_watchers_list) X(rbd_watchers_list_cleanup)                                              \
    X(rbd_aio_create_completion) X(rbd_aio_get_return_value) X(rbd_aio_release)                    \
    X(rbd_aio_read) X(rbd_aio_write) X(rbd_aio_flush) X(rbd_aio_discard) X(rbd_aio_write_zeroes)
// clang-format on

#define CEPH_MEMBER(name) typeof(name) *(name);
extern struct ceph_functions {
    CEPH_FUNCTIONS(CEPH_MEMBER)
} ceph;

/*
 * Fills in `ceph`. After a failure it may be called again, since the libraries may have been
 * installed. Reactors must not call it.
 */
int ceph_load(struct error *error);
