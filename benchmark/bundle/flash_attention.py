"""SGLang's FlashAttention 3, cut down to the kernels that the bundle's models launch.

The whole library has 1.7 GB. CUDA reads a file of kernels only when one of them is first launched,
so the others can be overwritten with zeros, which take no room in an archive.
"""

import mmap
import re
import struct
import zipfile
from pathlib import Path

from .contents import Files

# It was built for the machine's torch. Its `flash_attn.py` is that of SGLang 0.5.23's.
WHEEL = "sglang-kernel==0.4.4"
_LIBRARY = "flash_ops.abi3.so"
_SOURCES = re.compile(
    rb"flash_(fwd_hdim128_bf16_(paged_|split_|packgqa_)*sm90|fwd_combine|prepare_scheduler)_cu"
)
# Each source file has a "fat binary", which has an image of its kernels for each kind of GPU.
_MAGIC = bytes.fromhex("50ed55ba01001000")
_FAT_HEADER = struct.Struct("<8xQ")  # the size of its images
_IMAGE_HEADER = struct.Struct("<4xIQ")  # its own size, and the image's


def blank_unused(library: mmap.mmap | bytearray) -> None:
    at = 0
    while (at := library.find(_MAGIC, at)) >= 0:
        (size,), at = _FAT_HEADER.unpack_from(library, at), at + _FAT_HEADER.size
        end = at + size
        if _SOURCES.search(library, at, end):
            at = end
        while at < end:
            header, size = _IMAGE_HEADER.unpack_from(library, at)
            at += header + size
            library[at - size : at] = bytes(size)


def files(wheel: Path, scratch: Path) -> Files:
    with zipfile.ZipFile(wheel) as archive:
        for name in (_LIBRARY, "flash_attn.py", "debug_utils.py"):
            path = Path(archive.extract(f"sgl_kernel/{name}", scratch))
            if name == _LIBRARY:
                with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as library:
                    blank_unused(library)
            yield path, f"sgl_kernel_parts/{name}"  # see `sitecustomize.py`
