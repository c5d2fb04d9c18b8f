"""Make the cache folder in which `--preload` and `--mirror` keep weights. Only its user may read or write there."""

import errno
import os


def private_folder(root: str, name: str) -> str:
    """Return a folder of the cache, made if need be. Raise OSError if it cannot be trusted."""
    folder = os.path.join(root, name)
    for path in root, folder:
        os.makedirs(path, 0o700, exist_ok=True)
        status = os.stat(path)
        if status.st_uid != os.geteuid() or os.lstat(path).st_uid != os.geteuid():
            raise OSError(errno.EPERM, "it belongs to another user", path)
        if status.st_mode & 0o077:
            os.chmod(path, 0o700)
    return folder
