"""Event streams and their events, as (type, data, id). Every parser of ours must agree on them."""

BOM = "\ufeff"

STREAMS = {
    "one event": ("data: a\n\n", [("message", "a", "")]),
    "no space": ("data:a\n\n", [("message", "a", "")]),
    "only one space is dropped": ("data:  a \n\n", [("message", " a ", "")]),
    "colons in a value": ("data:a: b:\n\n", [("message", "a: b:", "")]),
    "several data lines": ("data: a\ndata:\ndata: b\n\n", [("message", "a\n\nb", "")]),
    "no colon": ("data\n\ndata\ndata\n\n", [("message", "", ""), ("message", "\n", "")]),
    "comments": (": ping\n\ndata: a\n:data: x\ndata: b\n\n", [("message", "a\nb", "")]),
    "other fields": ("retry: 5\nData: x\ndata : x\n data: x\ndata: a\n\n", [("message", "a", "")]),
    "a type lasts for one event": (
        "data: a\nevent: x\nevent:y z\n\ndata: b\n\n",
        [("y z", "a", ""), ("message", "b", "")],
    ),
    "no data, no event": ("event: x\nid: 7\n\n\ndata: a\n\n", [("message", "a", "7")]),
    "an id lasts until the next": (
        "id: 1\ndata: a\n\nid: 2\0\ndata: b\n\nid\ndata: c\n\n",
        [("message", "a", "1"), ("message", "b", "1"), ("message", "c", "")],
    ),
    "a leading BOM": (f"{BOM}data: {BOM}a\n\n{BOM}data: x\n\n", [("message", f"{BOM}a", "")]),
    "two BOMs": (f"{BOM}{BOM}data: x\n\ndata: a\n\n", [("message", "a", "")]),
    "other separators are data": (
        "data: é\u2028\x85\v\f\x1c🙂\n\n",
        [("message", "é\u2028\x85\v\f\x1c🙂", "")],
    ),
    "an unfinished event": ("data: a\n\ndata: b\n", [("message", "a", "")]),
    "mixed line ends": ("data: a\rdata: b\r\ndata: c\n\r", [("message", "a\nb\nc", "")]),
}


def chunkings(stream):
    """The stream with each kind of line end: cut in two at every byte, and byte by byte."""
    for end in ["\n"] if "\r" in stream else ["\n", "\r\n", "\r"]:
        data = stream.replace("\n", end).encode()
        yield from ([data[:at], b"", data[at:]] for at in range(len(data)))
        yield [bytes([byte]) for byte in data]
