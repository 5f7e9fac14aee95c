"""`ringway bench` on an image. No test judges a speed."""

from bench.command import contenders, measure, needs_two_cpus
from remote.ceph.cluster import POOL, USER
from ringway.bench.processes import scratch_folder


@needs_two_cpus
def test_placement_compares_an_image_with_a_local_file(cluster, new_image, monkeypatch):
    monkeypatch.setattr("ringway.bench.host.BUSY_SAMPLE_SECONDS", 0)
    image = new_image()["rbd_name"]
    remote = f"rbd:{POOL}/{image}"
    flags = [f"--remote={remote}", f"--destroy={remote}", f"--rbd-user={USER}"]
    flags += [f"--rbd-config-file={cluster.config_file}", "--seconds=0.2"]
    with scratch_folder("/var/tmp") as folder:
        small, large = measure(folder, "placement", *flags)["placement"]["charts"]
    for chart in (small, large):
        assert contenders(chart) == ["remote", "local"]
        for point in chart["points"]:
            assert [(ratio["of"], ratio["to"]) for ratio in point["ratios"]] == [
                ("remote", "local")
            ]
    assert cluster.watchers(image) == []
    assert cluster.run("rbd", "diff", f"{POOL}/{image}").strip(), "nothing was written to the image"
