"""RBD bdevs, as far as no cluster is needed. The rest is in tests/remote/ceph/."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from remote.ceph.cluster import new_key
from ringway import Client, RpcError
from support.rig import INVALID_PARAMS, refused
from support.waiting import wait_until

ENOTSUP, ETIMEDOUT = -95, -110
KEY = new_key()


@pytest.fixture
def silent():
    """The parameters for an image whose monitor never answers."""
    with socket.create_server(("127.0.0.1", 0)) as monitor:
        config = {"mon_host": f"[v2:127.0.0.1:{monitor.getsockname()[1]}]", "key": KEY}
        yield {"pool_name": "vms", "rbd_name": "a", "block_size": 512, "config": config}


def opening_threads(daemon):
    return daemon.thread_states("rbd-worker") - {"?"}


def test_an_unreachable_cluster_gives_an_error_in_time_and_holds_up_no_other_call(
    start_rig, silent
):
    rig = start_rig()
    with ThreadPoolExecutor() as pool, Client(rig.daemon.rpc_socket) as other:
        start = time.monotonic()
        creation = pool.submit(other.call, "bdev_rbd_create", name="far", **silent)
        wait_until(lambda: opening_threads(rig.daemon), "the call to begin")
        rig.settle()
        assert not creation.done()
        with refused(ETIMEDOUT, "vms/a", "monitor"):
            creation.result()
        assert time.monotonic() - start < 15
    assert rig.bdev_names() == ["bystander-disk"]


def test_a_stop_does_not_wait_for_a_creation(start_rig, silent):
    daemon = start_rig().daemon
    with ThreadPoolExecutor() as pool, Client(daemon.rpc_socket) as other:
        creation = pool.submit(other.call, "bdev_rbd_create", **silent)
        wait_until(lambda: opening_threads(daemon), "the call to begin")
        daemon.stop()
        with refused(-125, "stopping"):
            creation.result()


def test_bad_parameters(start_rig, silent, tmp_path):
    rig = start_rig()
    config = silent["config"]
    for change, word in [
        ({"block_size": 1000}, "power of two"),
        ({"pool_name": ""}, "pool_name"),
        ({"rbd_name": "x" * 256}, "255 bytes"),
        ({"user_id": "client.admin"}, "without"),
        ({"config": [KEY]}, "object"),
        ({"config": config | {"debug_ms": 1}}, "string"),
        ({"config": config | {"debug_ms": "1" * 9000}}, "8192"),
        ({"config": config | {"no_such_option": KEY}}, "no_such_option"),
        ({"config": config | {"rbd_cache_size": KEY}}, "rbd_cache_size"),
        ({"cluster_name": "main"}, "takes the place"),
    ]:
        with refused(INVALID_PARAMS, word):
            rig.rpc("bdev_rbd_create", **silent | change)
    with refused(-2, tmp_path / "none.conf"):
        rig.rpc("bdev_rbd_create", **silent, config_file=str(tmp_path / "none.conf"))
    with refused(-19, "no cluster"):
        rig.rpc("bdev_rbd_create", **silent | {"config": None}, cluster_name="main")
    rig.bdev("ram")
    with refused(-17):
        rig.rpc("bdev_rbd_create", name="ram", **silent)
    for method, params in (("delete", {}), ("resize", {"new_size": 8})):
        with refused(-19, "malloc"):
            rig.rpc(f"bdev_rbd_{method}", name="ram", **params)
    assert KEY not in rig.daemon.log()


@pytest.mark.parametrize("logging", [{}, {"log_to_stderr": "true", "err_to_stderr": "true"}])
@pytest.mark.parametrize("option", ["key", "keyring"])
def test_a_key_that_cannot_be_decoded_is_not_quoted(start_rig, silent, tmp_path, option, logging):
    rig, damaged, keyring = start_rig(), KEY[1:], tmp_path / "keyring"
    keyring.write_text(f"[client.admin]\nkey = {damaged}\n")
    del silent["config"]["key"]
    silent["config"] |= {option: damaged if option == "key" else str(keyring), **logging}
    with pytest.raises(RpcError, match="valid key") as caught:
        rig.rpc("bdev_rbd_create", **silent)
    rig.daemon.stop()
    assert damaged not in str(caught.value) + rig.daemon.log()


def test_registered_clusters_are_saved_and_show_no_keys(start_rig, tmp_path):
    rig = start_rig("--state-dir", tmp_path / "state")
    client = rig.daemon.client
    options = {"mon_host": "m", "keyring": "/k", "key": KEY, " key ": KEY}
    assert client.bdev_rbd_register_cluster("main", user_id="vm", config_param=options) == "main"
    with refused(-17):
        client.bdev_rbd_register_cluster("main")
    rig.daemon.restart()
    shown = {"user_id": "vm", "config_param": {"mon_host": "m", "keyring": "/k"}}
    assert client.bdev_rbd_get_clusters_info() == [{"cluster_name": "main", **shown}]
    assert KEY not in json.dumps(client.framework_get_config("bdev"))
    state = tmp_path / "state" / "state"
    assert KEY in state.read_text()
    assert state.stat().st_mode & 0o077 == 0
    client.bdev_rbd_unregister_cluster("main")
    with refused(-19):
        client.bdev_rbd_unregister_cluster("main")
    assert KEY not in state.read_text()


def test_a_host_without_the_libraries_runs_all_else(start_rig, silent, tmp_path):
    (tmp_path / "librbd.so.1").touch()
    rig = start_rig(env={"LD_LIBRARY_PATH": str(tmp_path)})
    with refused(ENOTSUP, "install librbd1"):
        rig.rpc("bdev_rbd_create", **silent)
    rig.settle()
    needed = subprocess.run(["ldd", rig.daemon.program], capture_output=True, text=True, check=True)
    assert "librbd" not in needed.stdout
    assert "librados" not in needed.stdout
