import shutil
import zipfile

import pytest

from released.record import RELEASES


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    home = tmp_path_factory.mktemp("releases")
    for version, path in RELEASES.items():
        with zipfile.ZipFile(path) as archive:
            archive.extractall(home / version)
    return home


@pytest.fixture
def release(version, unpacked, tmp_path, monkeypatch):
    """A working folder with all that the release of this `version` stored."""
    shutil.copytree(unpacked / version, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
