import errno
import os
import signal
import stat
import struct

import pytest

from tensorize.support.files import replacing


@pytest.fixture(params=["local", "network"])
def folder(request, tmp_path, monkeypatch):
    """A network file system has no files without a name."""

    def named_only(path, flags, *arguments, opening=os.open, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return opening(path, flags, *arguments, **options)

    if request.param == "network":
        monkeypatch.setattr(os, "open", named_only)
    return tmp_path


def write(path, text):
    with replacing(path) as partial:
        partial.write_text(text)


def killed_while_writing(path):
    if not (child := os.fork()):
        try:
            with replacing(path) as partial:
                partial.write_text("half")
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444, 0o755], ids=oct)
def test_a_replaced_file_keeps_its_permissions(folder, mode):
    (path := folder / "file").write_text("old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    with replacing(path) as partial:
        assert not partial.stat().st_mode & 0o077
        partial.write_text("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)
    assert path.stat().st_mtime > 0


def test_a_replaced_file_keeps_its_owner_and_its_access_list(folder):
    (path := folder / "file").write_text("old")
    owner = (1234, 5678) if os.getuid() == 0 else (os.getuid(), max([os.getgid(), *os.getgroups()]))
    os.chown(path, *owner)
    entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access = struct.pack("I", 2) + b"".join(struct.pack("HHi", *entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", access)
    write(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == owner
    assert os.getxattr(path, "system.posix_acl_access") == access


def test_a_new_file_has_the_usual_permissions(folder):
    (usual := folder / "usual").touch()
    write(path := folder / "file", "new")
    assert path.stat().st_mode == usual.stat().st_mode


def test_a_killed_writer_leaves_nothing_on_a_local_disk(tmp_path):
    killed_while_writing(tmp_path / "file")
    assert not os.listdir(tmp_path)


def test_what_a_killed_writer_left_goes_with_the_next_write(folder):
    (path := folder / "file").write_text("old")
    (folder / ".mine.partial").write_text("the user's")
    killed_while_writing(path)
    write(folder / "other", "new")
    assert (sorted(os.listdir(folder)), path.read_text()) == (
        [".mine.partial", "file", "other"],
        "old",
    )


def test_a_writer_at_work_is_left_alone(folder):
    with replacing(folder / "slow") as partial:
        write(folder / "quick", "first")
        partial.write_text("slow")
        write(folder / "quick", "second")
    assert {x.name: x.read_text() for x in folder.iterdir()} == {"slow": "slow", "quick": "second"}
