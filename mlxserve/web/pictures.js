// A file as a picture to send: a data URL that is made once, so that every turn has the same bytes.

import { element } from "./dom.js";

export const PICTURE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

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

export async function readPicture(file) {
  if (!PICTURE_TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF picture.`);
  try {
    return { name: file.name, url: await dataUrlOf(await smallEnough(file)) };
  } catch {
    throw new Error(`${file.name} cannot be read as a picture. It may be damaged, or too large.`);
  }
}

export const pictureNode = ({ name, url }) => element("img", { src: url, alt: name, title: name });
