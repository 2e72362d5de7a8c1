"""A container's CPU limit, as Docker and Kubernetes lay it out."""

import os
from pathlib import Path

import pytest

from hubconv_core.engine import cores
from tests.support.files import write


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        (
            "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ("0::/", {}, 64),
    ],
)
def test_the_limit_counts_and_not_the_hosts_cores(monkeypatch, memberships, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", write("memberships", memberships + "\n"))
    monkeypatch.setattr(cores, "_CGROUPS", Path("groups"))
    for name, content in files.items():
        write(f"groups/{name}", content)
    assert cores.usable_cores() == expected
