// The attachments of the question that is being written: pasted, dropped or chosen.

import { ACCEPTED, attachmentNode, isPicture, readAttachment } from "./attachments.js";
import { currentModel } from "./controls.js";
import { hasPictures, mayHaveScans, wouldLosePreviousChat } from "./conversation.js";
import { byId, element } from "./dom.js";
import { forget, keep, kept } from "./storage.js";

export class Tray {
  attachments = kept("attachments", []);
  #list = byId("tray");
  #around;
  #refusals = [];
  #isKept = true;
  #reading = Promise.resolve();
  #unread = 0;

  // Every change to the page is passed to `around` as a function, so that the chat can keep its scroll position.
  constructor(around) {
    this.#around = around;
    const chooser = Object.assign(byId("chooser"), { accept: ACCEPTED });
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
    addEventListener("modelchange", () => this.showNote());
    this.#list.onpointerleave = ({ pointerType }) => pointerType === "mouse" && this.#closeGaps();
    this.#showAttachments();
  }

  // Waits for the files that are still being read. False if one of them was refused.
  async isReady() {
    if (!this.#unread) return true;
    while (this.#unread) await this.#reading;
    return !this.#refusals.length;
  }

  set(attachments, refusals = []) {
    this.#store(attachments, refusals);
    this.#showAttachments();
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
      const [attachments, refusals] = [[], []];
      for (const file of files) {
        try {
          attachments.push(await readAttachment(file));
        } catch (error) {
          refusals.push(error.message);
        }
      }
      this.#unread -= files.length;
      this.set([...this.attachments, ...attachments], refusals);
    });
    byId("message").focus();
  }

  #store(attachments, refusals) {
    [this.attachments, this.#refusals] = [attachments, refusals];
    forget("attachments"); // if these do not fit, a reload must not bring back others
    this.#isKept = !attachments.length || keep("attachments", attachments);
  }

  #thumbnail(attachment) {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${attachment.name}` }, "×");
    const item = element("li", {}, attachmentNode(attachment), remove);
    remove.onclick = ({ detail: clicks }) => {
      this.#store(this.attachments.filter((other) => other !== attachment), []);
      item.classList.add("absent"); // closing the gap now would slide the next one's button under the pointer
      if (!clicks || !this.attachments.length) this.#closeGaps();
      this.showNote();
      byId("message").focus();
    };
    return item;
  }

  #closeGaps() {
    for (const gap of this.#list.querySelectorAll(".absent")) gap.remove();
  }

  #showAttachments() {
    this.#around(() => this.#list.replaceChildren(...this.attachments.map((attachment) => this.#thumbnail(attachment))));
    this.showNote();
  }

  showNote() {
    const notes = [...this.#refusals];
    const model = currentModel();
    if (model?.vision === false) {
      if (this.attachments.some(isPicture)) notes.push(`${model.id} cannot see pictures. Choose another model.`);
      else if (hasPictures()) notes.push(`${model.id} cannot see the pictures in this chat, and will answer without them.`);
      else if (mayHaveScans()) notes.push(`${model.id} cannot see, and will answer without any scanned pages.`);
    }
    if (!this.#isKept) notes.push("The browser has no room to keep these files, so a reload would lose them.");
    if (wouldLosePreviousChat()) notes.push("The browser has no room for the previous chat, so a reload would lose it.");
    const [note, text] = [byId("tray-note"), notes.join("\n")];
    if (note.textContent !== text) this.#around(() => (note.textContent = text));
  }
}
