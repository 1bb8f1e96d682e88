// The pictures of the question that is being written: pasted, dropped or chosen.

import { currentModel } from "./controls.js";
import { keep } from "./conversation.js";
import { byId, element } from "./dom.js";
import { PICTURE_TYPES, pictureNode, readPicture } from "./pictures.js";

export class Tray {
  pictures = JSON.parse(sessionStorage.pictures ?? "[]");
  #list = byId("tray");
  #around;
  #refusals = [];
  #isKept = true;
  #reading = Promise.resolve();
  #unread = 0;

  // Every change to the page is passed to `around` as a function, so that the chat can keep its scroll position.
  constructor(around) {
    this.#around = around;
    const chooser = Object.assign(byId("chooser"), { accept: PICTURE_TYPES.join() });
    byId("attach").onclick = () => chooser.click();
    chooser.onchange = () => {
      this.#read([...chooser.files]);
      chooser.value = ""; // or the same file could not be chosen again
    };
    addEventListener("paste", (event) => {
      // Office programs copy a picture of the text along with it.
      const isText = ["text/plain", "text/html"].every((type) => event.clipboardData.types.includes(type));
      if (!isText) this.#receive(event, event.clipboardData);
    });
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => this.#receive(event, event.dataTransfer));
    addEventListener("modelchange", () => this.#showNote());
    this.#list.onpointerleave = ({ pointerType }) => pointerType === "mouse" && this.#closeGaps();
    this.#showPictures();
  }

  // Waits for the files that are still being read. False if one of them was refused.
  async isReady() {
    if (!this.#unread) return true;
    while (this.#unread) await this.#reading;
    return !this.#refusals.length;
  }

  set(pictures, refusals = []) {
    this.#store(pictures, refusals);
    this.#showPictures();
  }

  #receive(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    location.hash = "#chat";
    this.#read([...files]);
  }

  #read(files) {
    this.#unread += files.length;
    this.#reading = this.#reading.then(async () => {
      const [pictures, refusals] = [[], []];
      for (const file of files) {
        try {
          pictures.push(await readPicture(file));
        } catch (error) {
          refusals.push(error.message);
        }
      }
      this.#unread -= files.length;
      this.set([...this.pictures, ...pictures], refusals);
    });
    byId("message").focus();
  }

  #store(pictures, refusals) {
    [this.pictures, this.#refusals] = [pictures, refusals];
    sessionStorage.removeItem("pictures"); // if these do not fit, a reload must not bring back others
    this.#isKept = !pictures.length || keep("pictures", pictures);
  }

  #thumbnail(picture) {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${picture.name}` }, "×");
    const item = element("li", {}, pictureNode(picture), remove);
    remove.onclick = ({ detail: clicks }) => {
      this.#store(this.pictures.filter((other) => other !== picture), []);
      item.classList.add("absent"); // closing the gap now would slide the next one's button under the pointer
      if (!clicks || !this.pictures.length) this.#closeGaps();
      this.#showNote();
      byId("message").focus();
    };
    return item;
  }

  #closeGaps() {
    for (const gap of this.#list.querySelectorAll(".absent")) gap.remove();
  }

  #showPictures() {
    this.#around(() => this.#list.replaceChildren(...this.pictures.map((picture) => this.#thumbnail(picture))));
    this.#showNote();
  }

  #showNote() {
    const notes = [...this.#refusals];
    const model = currentModel();
    if (this.pictures.length && model?.vision === false) notes.push(`${model.id} cannot see pictures. Choose another model.`);
    if (!this.#isKept) notes.push("The browser has no room to keep these pictures, so a reload would lose them.");
    const [note, text] = [byId("tray-note"), notes.join("\n")];
    if (note.textContent !== text) this.#around(() => (note.textContent = text));
  }
}
