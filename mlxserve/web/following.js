// Keeps a growing box scrolled to its end. It stops when the reader scrolls up, and resumes when they scroll back.

const NEAR_THE_END_PX = 40;

export class Follower {
  isFollowing = true;
  #box;
  #lastTop = 0;

  constructor(box) {
    this.#box = box;
  }

  // Every change to the box goes through here, so any other movement is the reader's.
  around = (change) => {
    const box = this.#box;
    if (box.clientHeight) {
      const [moved, below] = [box.scrollTop - this.#lastTop, box.scrollHeight - box.scrollTop - box.clientHeight];
      if (below < 2 || (moved > 0 && below < NEAR_THE_END_PX)) this.isFollowing = true;
      else if (moved < 0) this.isFollowing = false;
    }
    change();
    if (!box.clientHeight) return; // hidden, and so without a position
    // Scrolling would move a button away from the pointer that is about to click it.
    const isAiming = box.querySelector(":is(.copy, .hurry):hover") && matchMedia("(hover: hover)").matches;
    if (this.isFollowing && !isAiming) box.scrollTop = box.scrollHeight;
    this.#lastTop = box.scrollTop;
  };

  goToEnd() {
    this.#box.scrollTop = this.#box.scrollHeight;
    this.#lastTop = this.#box.scrollTop;
    this.isFollowing = true;
  }

  // Restores the position, which the box loses while it is hidden.
  resume() {
    this.#box.scrollTop = this.isFollowing ? this.#box.scrollHeight : this.#lastTop;
    this.#lastTop = this.#box.scrollTop;
  }
}
