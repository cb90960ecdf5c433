// The conversation as it is shown: questions, answers as they stream, and the scrolling.

const DRAW_PAUSE_MS = 40;
const DRAW_PAUSE_RATIO = 4; // an answer that is slow to draw is drawn less often

function addCopyButton(parent, what, text) {
  const button = addButton(parent, "copy", "Copy");
  button.setAttribute("aria-label", `Copy ${what}`);
  button.addEventListener("click", () => copyFrom(button, text));
}

function addImage(parent, { url, name }) {
  Object.assign(add(parent, "img"), { src: url, alt: name, title: name });
}

// Keeps the end in view, from a new question until the reader scrolls up.
class Transcript {
  log = byId("messages");
  isFollowing = true;
  lastTop = 0;

  constructor() {
    this.log.addEventListener("scroll", () => this.noteScroll());
    const observer = new ResizeObserver(() => this.follow());
    for (const each of [this.log, byId("turns")]) observer.observe(each);
    byId("latest").addEventListener("click", () => {
      this.jumpToEnd();
      this.log.focus();
    });
  }

  get isAtEnd() {
    return this.log.scrollHeight - this.log.scrollTop - this.log.clientHeight < 4;
  }

  noteScroll() {
    if (this.isAtEnd) this.isFollowing = true;
    else if (this.log.scrollTop < this.lastTop) this.isFollowing = false;
    this.lastTop = this.log.scrollTop;
    byId("latest").hidden = this.isFollowing;
  }

  follow() {
    if (this.isFollowing) this.log.scrollTop = this.log.scrollHeight;
    this.lastTop = this.log.scrollTop;
    this.noteScroll();
  }

  jumpToEnd() {
    this.isFollowing = true;
    this.follow();
  }

  change(work) {
    this.noteScroll(); // the event for the reader's last scroll may not have come yet
    work();
    this.follow();
  }

  // Returns the answer to it.
  ask({ text, images }, model) {
    const turn = add(byId("turns"), "div", "turn");
    const question = add(turn, "div", "question");
    const pictures = add(question, "div", "images");
    for (const image of images) addImage(pictures, image);
    if (text) {
      add(question, "p", "user", text);
      addCopyButton(question, "question", text);
    }
    const answer = new Answer(this, turn, model);
    this.jumpToEnd();
    return answer;
  }

  clear() {
    byId("turns").replaceChildren();
    this.jumpToEnd();
  }
}

class Answer {
  startedAt = performance.now();
  firstAt = null; // when the first token came
  thoughtUntil = null;
  facts = new Map();
  isComplete = false;
  timer = null;
  pause = 0;

  constructor(transcript, turn, model) {
    Object.assign(this, { transcript, turn, model });
    this.facts.set("model", model);
    this.element = add(turn, "div", "assistant");
    this.element.setAttribute("aria-busy", "true");
    this.waiting = add(this.element, "p", "waiting");
    this.fold = add(this.element, "details", "reasoning");
    this.fold.hidden = true;
    this.summary = add(this.fold, "summary", "", "Thinking…");
    this.reasoning = new MarkdownView(add(this.fold, "div"));
    this.text = new MarkdownView(add(this.element, "div", "text"));
    this.fold.addEventListener("toggle", () => this.drawReasoning());
    // Finished reasoning is read from its start.
    this.summary.addEventListener("click", () => {
      if (this.thoughtUntil !== null) transcript.isFollowing = false;
    });
  }

  get hasBegun() {
    return this.firstAt !== null;
  }

  showWaiting(isLoading) {
    setText(this.waiting, isLoading ? `Loading ${this.model}…` : "Waiting…");
  }

  take({ choices, usage }) {
    const [choice] = choices ?? [];
    const { content, reasoning } = choice?.delta ?? {};
    if (reasoning) this.reasoning.source += reasoning;
    if (content) this.text.source += content;
    if ((content || reasoning) && !this.hasBegun) {
      this.firstAt = performance.now();
      const seconds = (this.firstAt - this.startedAt) / 1000;
      this.facts.set("first", `first token in ${formatSeconds(seconds)}`);
    }
    if (content) this.thoughtUntil ??= performance.now();
    if (choice?.finish_reason === "length") this.facts.set("end", "reached the length limit");
    if (usage) this.count(usage);
    this.timer ??= setTimeout(() => this.transcript.change(() => this.draw()), this.pause);
  }

  count({ prompt_tokens: numIn, completion_tokens: numOut, prompt_tokens_details: details }) {
    this.facts.set("in", `${numIn} tokens in (${details?.cached_tokens ?? 0} cached)`);
    const seconds = this.hasBegun ? (performance.now() - this.firstAt) / 1000 : 0;
    const speed = seconds > 0.2 && numOut > 1 ? ` at ${formatNumber((numOut - 1) / seconds)}/s` : "";
    this.facts.set("out", `${numOut} out${speed}`);
  }

  draw() {
    const startedAt = performance.now();
    clearTimeout(this.timer);
    this.timer = null;
    this.waiting.hidden = this.hasBegun || this.isComplete;
    this.fold.hidden = !this.reasoning.source.trim();
    if (this.thoughtUntil !== null && this.hasBegun) {
      const seconds = (this.thoughtUntil - this.firstAt) / 1000;
      setText(this.summary, `Thought for ${formatSeconds(seconds)}`);
    }
    this.drawReasoning();
    this.text.render(this.isComplete);
    this.transcript.follow(); // which lays the page out, so that this counts too
    this.pause = Math.max(DRAW_PAUSE_MS, DRAW_PAUSE_RATIO * (performance.now() - startedAt));
  }

  drawReasoning() {
    if (this.fold.open) this.reasoning.render(this.isComplete);
  }

  finish() {
    this.isComplete = true;
    this.thoughtUntil ??= performance.now();
    this.transcript.change(() => {
      this.draw();
      this.element.setAttribute("aria-busy", "false");
      const footer = add(this.element, "div", "bar footer");
      if (this.text.source) addCopyButton(footer, "answer", this.text.source);
      add(footer, "p", "note facts", [...this.facts.values()].join(" · "));
    });
  }

  // Takes the question away too.
  remove() {
    clearTimeout(this.timer);
    this.turn.remove();
  }
}
