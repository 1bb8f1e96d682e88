// A picture or a PDF to send: a data URL that is made once, so that every turn has the same bytes.

import { element } from "./dom.js";

const PDF = "application/pdf";
const DRAWN_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/avif", "image/bmp"];
// Only some browsers can draw these, or even give them a type. The server reads them all.
const OTHER_PICTURES = [".heic", ".heif", ".tif", ".tiff"];
export const ACCEPTED = [PDF, ...DRAWN_TYPES, ...OTHER_PICTURES].join();

const LARGEST_FILE_BYTES = 40_000_000; // in base64, it then fits a request

// The tab's storage holds about 5 MB, so a large picture is made smaller.
// That still leaves more pixels than a model sees by default.
const LARGEST_KEPT_BYTES = 300_000;
const MOST_PIXELS = 4_000_000;
const JPEG_QUALITY = 0.85;

const dataUrlOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });

function redrawn(bitmap, scale) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  const context = element("canvas", { width, height }).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // as the server does with transparency
  context.drawImage(bitmap, 0, 0, width, height);
  return new Promise((resolve) => context.canvas.toBlob(resolve, "image/jpeg", JPEG_QUALITY));
}

async function smallEnough(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (bitmap.width * bitmap.height)));
  if (scale === 1 && file.size <= LARGEST_KEPT_BYTES) return file;
  const copy = await redrawn(bitmap, scale);
  return scale === 1 && file.size <= copy.size ? file : copy;
}

async function drawnPicture(file) {
  try {
    return { name: file.name, url: await dataUrlOf(await smallEnough(file)), kind: "drawn" };
  } catch {
    throw new Error(`${file.name} cannot be read as a picture. It may be damaged, or too large.`);
  }
}

async function unchanged(file, kind) {
  if (file.size > LARGEST_FILE_BYTES) throw new Error(`${file.name} is over 40 MB.`);
  return { name: file.name, url: await dataUrlOf(file), kind };
}

export async function readAttachment(file) {
  const hasEnding = (ending) => file.name.toLowerCase().endsWith(ending);
  if (file.type === PDF || hasEnding(".pdf")) return unchanged(file, "pdf");
  if (DRAWN_TYPES.includes(file.type)) return drawnPicture(file);
  if (OTHER_PICTURES.some(hasEnding)) return drawnPicture(file).catch(() => unchanged(file, "undrawn"));
  throw new Error(`${file.name} is not a PDF, or a picture such as a PNG, JPEG or HEIC.`);
}

export const isPicture = ({ kind }) => kind !== "pdf";

export const asPart = ({ name, url, kind }) =>
  kind === "pdf" ? { type: "file", file: { filename: name, file_data: url } } : { type: "image_url", image_url: { url } };

export const attachmentNode = ({ name, url, kind }) =>
  kind === "drawn"
    ? element("img", { src: url, alt: name, title: name })
    : element("span", { className: "file", title: name }, name);
