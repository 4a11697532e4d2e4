import errno
import os
import stat

import pytest

from noiseplan import NoiseplanError
from noiseplan.files import write_text

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Only POSIX syncs folders.")


def fail_on_folders(monkeypatch, code):
    def sync(handle):
        if stat.S_ISDIR(os.fstat(handle).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", sync)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_a_rename_that_the_disk_failed_to_keep_is_an_error(code, monkeypatch, tmp_path):
    fail_on_folders(monkeypatch, code)
    with pytest.raises(NoiseplanError, match=os.strerror(code)):
        write_text(tmp_path / "mark.json", "text")


def test_a_file_system_that_never_syncs_folders_can_be_written(monkeypatch, tmp_path):
    fail_on_folders(monkeypatch, errno.EINVAL)
    write_text(tmp_path / "mark.json", "text")
    assert (tmp_path / "mark.json").read_text() == "text"
