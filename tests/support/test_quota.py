import os

import pytest

from tensorize.support import host, quota

V1 = "{root} {point} rw,nosuid shared:9 - cgroup cgroup rw,cpu,cpuacct"
V2 = "{root} {point} rw,nosuid - cgroup2 cgroup2 rw"


def v1(cores):
    return {"cpu.cfs_quota_us": int(cores * 1000) or -1, "cpu.cfs_period_us": 1000}


def v2(cores):
    return {"cpu.max": f"{int(cores * 1000) or 'max'} 1000"}


@pytest.mark.parametrize(
    ("mount", "line", "files"), [(V1, "4:cpu,cpuacct:{}", v1), (V2, "0::{}", v2)], ids=["v1", "v2"]
)
@pytest.mark.parametrize(
    ("root", "group", "limits", "cores"),
    [
        ("/", "/", {".": 2.5}, 3),
        ("/", "/a/b", {"a/b": 0.1}, 1),
        ("/", "/a/b:c", {"a": 4, "a/b:c": 0, "other": 1}, 4),
        ("/", "/a/b", {"a": 3, "a/b": 8}, 3),
        ("/docker/id", "/docker/id", {".": 5}, 5),
        ("/docker/id", "/docker/id/job", {".": 5, "job": 2}, 2),
        ("/", "/a", {"a": 0}, 16),
        ("/", "/a", {"a": 64}, 16),
    ],
)
def test_the_tightest_quota_counts(
    tmp_path, monkeypatch, mount, line, files, root, group, limits, cores
):
    point = tmp_path / "control groups"
    for folder, limit in limits.items():
        (point / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files(limit).items():
            (point / folder / name).write_text(f"{value}\n")
    mounted = mount.format(root=root, point=str(point).replace(" ", r"\040"))
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:3 {mounted}\n")
    (tmp_path / "cgroup").write_text(f"5:cpuset:/other\n{line.format(group)}\n")
    monkeypatch.setattr(quota, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    assert host.cores() == cores
