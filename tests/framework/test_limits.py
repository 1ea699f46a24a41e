import resource

import pytest

from rlweave.framework import ConfigError
from rlweave.framework.limits import memory_limit, require_room

MIB = 1 << 20
V1, V2 = "sys/fs/cgroup/memory/{}memory.limit_in_bytes", "sys/fs/cgroup/{}memory.max"


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {V2.format("a/b/"): 50 * MIB, V2.format("a/"): "max"}),
        ("0::/a/b", {V2.format("a/b/"): 70 * MIB, V2.format("a/"): 50 * MIB}),
        ("0::/", {V2.format(""): 50 * MIB}),
        ("4:memory:/a/b\n0::/", {V1.format("a/b/"): 2**63 - 4096, V1.format("a/"): 50 * MIB}),
        ("3:cpu:/a\n4:hugetlb,memory:/docker/x", {V1.format(""): 50 * MIB, V1.format("a/"): 1}),
    ],
)
def test_the_tightest_control_group_is_the_limit(tmp_path, groups, files):
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path) == (50 * MIB, "this container's limit")


@pytest.mark.parametrize(
    ("kind", "flag"), [(resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")]
)
def test_a_limit_of_the_process_counts(monkeypatch, tmp_path, kind, flag):
    none = resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda k: (50 * MIB if k == kind else none, none))
    assert memory_limit(tmp_path) == (50 * MIB, f"this process's limit (ulimit {flag})")


@pytest.mark.parametrize(("need", "words"), [(10**15, "1,000,000.0"), (10**400, r"1.0e\+391")])
def test_a_refusal_names_the_need_the_limit_and_the_settings(need, words):
    require_room(memory_limit()[0], "a table", "rows")
    message = rf"a table needs at least {words} GB.* limit.* GB; lower rows \(now 3\) or width"
    with pytest.raises(ConfigError, match=message):
        require_room(need, "a table", {"rows": 3, "width": 4})
