import hashlib
import os
import shutil
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from edgekiln.store import hashes
from edgekiln.store.cache import Cache
from edgekiln.store.hashes import digest, file_md5

LARGE = b"x" * (2 << 20)


def test_a_large_file_is_hashed_once_until_its_bytes_change(monkeypatch):
    path, reads, read = Path("large"), [], hashes._read
    monkeypatch.setattr(hashes, "_read", lambda path, algorithm: reads.append(algorithm) or read(path, algorithm))
    path.write_bytes(LARGE)
    assert file_md5(path) == file_md5(path) == hashlib.md5(LARGE).hexdigest()
    assert len(reads) == 2
    os.utime(path, (1, 1))
    assert file_md5(path) == hashlib.md5(LARGE).hexdigest()
    assert reads.count(hashlib.md5) == 1

    path.write_bytes(LARGE[:-1] + b"y")
    os.utime(path, (1, 1))
    assert file_md5(path) == hashlib.md5(LARGE[:-1] + b"y").hexdigest()


@given(
    st.dictionaries(st.sampled_from(["a", "a.b", "a-b/c", "B", "é ü", "a b/d/e"]), st.binary(max_size=9), min_size=1)
)
def test_a_folder_hashes_as_in_dvc_and_comes_back_whole(files):
    from dvc_data.hashfile.build import build
    from dvc_data.hashfile.db import HashFileDB
    from dvc_objects.fs.local import localfs

    for name in ("folder", "copy"):
        shutil.rmtree(name, ignore_errors=True)
    for name, content in files.items():
        Path("folder", name).parent.mkdir(parents=True, exist_ok=True)
        Path("folder", name).write_bytes(content)
    _, meta, theirs = build(HashFileDB(localfs, "odb"), str(Path("folder").absolute()), localfs, "md5", dry_run=True)
    ours, cache = digest(Path("folder")), Cache(folder="cache")
    assert ours == (theirs.hash_info.value, meta.size, meta.nfiles)
    cache.store(Path("folder"))
    assert cache.restore(ours.md5, Path("copy"))
    assert digest(Path("copy")) == ours
