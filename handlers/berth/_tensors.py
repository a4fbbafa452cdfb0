"""Tensors as they cross the socket: a name, a datatype, a shape and little-endian bytes."""

import struct
from typing import Any

from ._frames import Frame
from ._values import as_bytes

# NumPy's and PyTorch's name for each of the Open Inference Protocol's.
DATATYPES = {"BOOL": "bool", "BF16": "bfloat16"}
DATATYPES |= {f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)}
DATATYPES |= {
    f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)
}
NAMES = {own: name for name, own in DATATYPES.items()}
LENGTH = struct.Struct("<I")


def read(spec: dict[str, Any], frame: Frame) -> Any:
    """An array, or for BYTES a list of bytes."""
    import numpy

    data = frame.take(spec["size"])
    if spec["datatype"] == "BF16":
        return (
            (numpy.frombuffer(data, "uint16").astype("uint32") << 16)
            .view("float32")
            .reshape(spec["shape"])
        )
    if spec["datatype"] != "BYTES":
        return numpy.frombuffer(data, DATATYPES[spec["datatype"]]).reshape(spec["shape"]).copy()
    elements, start = [], 0
    while start < len(data):
        end = start + LENGTH.size + LENGTH.unpack_from(data, start)[0]
        elements.append(data[start + LENGTH.size : end])
        start = end
    return elements


def write(name: str, array: Any) -> tuple[dict[str, Any], bytes]:
    """What is no number goes as BYTES."""
    if datatype := NAMES.get(array.dtype.name):
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
    else:
        elements = map(as_bytes, array.ravel().tolist())
        datatype, data = "BYTES", b"".join(LENGTH.pack(len(each)) + each for each in elements)
    return {"name": name, "datatype": datatype, "shape": array.shape, "size": len(data)}, data
