"""Build layer tars from individual members."""

import io
import tarfile


def make_member(name, type_flag, data=b"", **fields):
    tar_info = tarfile.TarInfo(name)
    tar_info.type = type_flag
    tar_info.size = len(data)
    for key, value in fields.items():
        setattr(tar_info, key, value)
    return tar_info, data


def make_file(name, data=b"", **fields):
    return make_member(name, tarfile.REGTYPE, data, **fields)


def make_directory(name, mode=0o755, **fields):
    return make_member(name, tarfile.DIRTYPE, mode=mode, **fields)


def make_symlink(name, target):
    return make_member(name, tarfile.SYMTYPE, linkname=target, mode=0o777)


def make_hard_link(name, target, **fields):
    return make_member(name, tarfile.LNKTYPE, linkname=target, **fields)


def make_header_without_data(type_flag, size):
    """Return a header that declares `size` bytes, without any data."""
    tar_info, _ = make_member("false", type_flag, size=size)
    return tar_info.tobuf(tarfile.GNU_FORMAT)


def make_layer(*members, tar_format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for tar_info, data in members:
            archive.addfile(tar_info, io.BytesIO(data))
    return buffer.getvalue()
