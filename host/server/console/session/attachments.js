// Images and documents: how a message shows them, and how a file becomes one.

import { h } from "../ui/dom.js";
import { bytes, literal } from "../ui/format.js";

const PICTURE = /^image\/(png|jpeg|gif|webp)$/;
const PDF = "application/pdf";
const PREVIEW_BYTES = 3000;

/** The views of the `images` and `documents` of an input or a message. */
export function attachmentViews({ images = [], documents = [] }) {
  return [...images, ...documents].map((each) =>
    PICTURE.test(each.media_type)
      ? h("img", { src: `data:${each.media_type};base64,${each.data}`, alt: "Attached image" })
      : fileView(each),
  );
}

function fileView({ data, media_type, name = "" }) {
  const size = (data.length / 4) * 3 - data.slice(-2).replace(/[^=]/g, "").length;
  const start = decoded(data.slice(0, (PREVIEW_BYTES / 3) * 4));
  const preview =
    media_type.startsWith("text/") && new TextDecoder().decode(start, { stream: true });
  return h(
    "div.file",
    null,
    h("strong", null, literal(name || "Attachment")),
    h("span.faint", null, `${media_type}, ${bytes(size)}`),
    h("button.quiet", { onclick: () => download(data, name) }, "Download"),
    preview &&
      h(
        "details.reasoning",
        null,
        h("summary", null, "Preview"),
        h("div.text", null, preview, size > PREVIEW_BYTES && "…"),
      ),
  );
}

const decoded = (base64) => Uint8Array.from(atob(base64), (each) => each.charCodeAt(0));

/** As plain bytes, so that no browser shows the file as a page of this origin. */
function download(data, name) {
  const href = URL.createObjectURL(new Blob([decoded(data)], { type: "application/octet-stream" }));
  h("a", { href, download: name || "attachment" }).click();
  URL.revokeObjectURL(href);
}

/** The `images` and `documents` of an input. Throws for a file that is neither. */
export async function encodeFiles(files) {
  const input = { images: [], documents: [] };
  for (const file of files) {
    const { name, type } = file;
    const data = await base64Of(file);
    if (!PICTURE.test(type) && type !== PDF) await requireUtf8(file);
    if (PICTURE.test(type)) input.images.push({ data, media_type: type });
    else input.documents.push({ data, name, media_type: type === PDF ? PDF : "text/plain" });
  }
  return input;
}

async function requireUtf8(file) {
  try {
    new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
  } catch {
    throw new Error(`${file.name} is not an image, a PDF or text saved as UTF-8`);
  }
}

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} could not be read; attach it again`));
    reader.readAsDataURL(file);
  });
}
