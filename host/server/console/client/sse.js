// Parses server-sent events as the WHATWG HTML standard defines them, like bus/sse.py.

/**
 * Returns `feed(bytes)` for one stream, which returns the events, `{type, data, id}`, that those
 * bytes complete. A chunk may end at any byte. `id` is the last id of an earlier connection.
 */
export function eventParser(id = "") {
  const decoder = new TextDecoder(); // it drops a leading byte order mark
  let [partial, afterCr, type, data] = ["", false, "", []];
  return (bytes) => {
    const text = decoder.decode(bytes, { stream: true });
    if (!text) return [];
    const lines = (afterCr && text[0] === "\n" ? text.slice(1) : text).split(/\r\n?|\n/);
    afterCr = text.endsWith("\r");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    const events = [];
    for (const line of lines) {
      const [name] = line.split(":", 1);
      const value = line.slice(name.length + (line[name.length + 1] === " " ? 2 : 1));
      if (name === "data") data.push(value);
      else if (name === "event") type = value;
      else if (name === "id" && !value.includes("\0")) id = value;
      else if (!line) {
        if (data.length) events.push({ type: type || "message", data: data.join("\n"), id });
        [type, data] = ["", []];
      }
    }
    return events;
  };
}
