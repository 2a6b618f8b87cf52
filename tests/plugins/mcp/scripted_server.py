"""An MCP server over stdio that misbehaves on request. It starts fast, as it uses no SDK.

Its arguments are moods: `stubborn` outlives its input and SIGTERM, `once` starts only once, and
`strict` exits unless `initialize` comes first. A JSON object gives replies: its key is a method,
and then any cursor after a space.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ODD_NAMES = ["a.b", "a_b", "a/b", "日本", "x" * 80 + "1", "x" * 80 + "2"]
NAMES = ["about", "give", "refuse", "die", "hang", "ignore", "flood", "grow", "spawn", *ODD_NAMES]
cancelled = []


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"result": {"content": [{"type": "text", "text": json.dumps(value)}]}}


def page(start):
    tools = [
        {
            "name": name,
            "description": name,
            "inputSchema": {"type": "object"},
            "annotations": {"readOnlyHint": name == "about"},
        }
        for name in NAMES[start : start + 4]
    ]
    return {"tools": tools} | ({"nextCursor": str(start + 4)} if NAMES[start + 4 :] else {})


def call(name, arguments, token):
    match name:
        case "about":
            facts = {"pid": os.getpid(), "cwd": os.getcwd(), "cancelled": len(cancelled)}
            return text(facts | {"env": dict(os.environ), "args": sys.argv[1:]})
        case "give":
            return {"result": arguments}
        case "refuse":
            return {"error": {"code": -32602, "message": "not like that"}}
        case "die":
            print("dying of", arguments, file=sys.stderr, flush=True)
            os._exit(3)
        case "hang":
            time.sleep(100)
        case "ignore":
            send(method="notifications/progress", params={"progressToken": token, "progress": 1})
            return None
        case "flood":
            print("a stray line that is not JSON")
            sys.stderr.write("noise " * 5_000_000)
        case "grow":
            NAMES.append("grown")
            send(method="notifications/tools/list_changed")
        case "spawn":
            return text(subprocess.Popen(["sleep", "100"]).pid)
    return text(name)


def answer(method, params):
    replies = next((json.loads(each) for each in sys.argv[1:] if each.startswith("{")), {})
    if reply := replies.get(f"{method} {params['cursor']}" if "cursor" in params else method):
        return reply
    match method:
        case "initialize":
            about = {"serverInfo": {"name": "scripted", "version": "1"}, "instructions": "Be kind."}
            can = {"capabilities": {"tools": {"listChanged": True}}}
            can["capabilities"] |= {name.partition("/")[0]: {} for name in replies if "/" in name}
            return {"result": {"protocolVersion": "2025-06-18", **about, **can}}
        case "tools/list":
            return {"result": page(int(params.get("cursor", 0)))}
        case "tools/call":
            return call(params["name"], params["arguments"], params["_meta"]["progressToken"])
    return {"error": {"code": -32601, "message": "no such method"}}


if __name__ == "__main__":
    if "once" in sys.argv:
        with open("starts", "a") as starts:
            starts.write("x")
        if Path("starts").read_text() != "x":
            sys.exit("never again")
    if "stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for line in sys.stdin:
        request = json.loads(line)
        if "strict" in sys.argv and request.get("method") == "server/discover":
            with open("probes", "a") as probes:
                probes.write("x")
            sys.exit("expected initialize")
        if request.get("method") == "notifications/cancelled":
            cancelled.append(request)
        elif "id" in request and (reply := answer(request["method"], request.get("params", {}))):
            send(id=request["id"], **reply)
    if "stubborn" in sys.argv:
        time.sleep(100)
