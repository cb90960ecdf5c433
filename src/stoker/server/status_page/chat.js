// The chat: sending, the history and its errors. The conversation lives only in this page.

function userMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}

class Chat {
  history = []; // the messages of the turns that were answered
  running = null; // { answer, controller }, while an answer streams
  problem = null; // { isOutage, hasSeenOutage }, while one is shown
  withdrawn = null; // a message that got no answer, and that the user may still want
  transcript = new Transcript();
  picker = new Picker();
  settings = new Settings();
  draft = new Draft((text) => this.report(text));

  // `poll` has the server asked for its state at once.
  constructor(api, poll) {
    Object.assign(this, { api, poll });
    // A double click is one click, also if the first was refused and its text is back in the box.
    byId("send").addEventListener("click", ({ detail }) => detail <= 1 && this.send());
    byId("message").addEventListener("keydown", (event) => {
      // Safari ends a composition before the Enter that confirms it, which has this key code.
      if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
      // A phone's keyboard has no other way to add a line.
      const isTouch = matchMedia("(pointer: coarse)").matches;
      if (event.shiftKey || (isTouch && !event.ctrlKey && !event.metaKey)) return;
      event.preventDefault();
      if (!event.repeat) this.send();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.stop();
    });
    byId("stop").addEventListener("click", () => this.stop());
    byId("clear").addEventListener("click", () => this.clear());
    byId("restore").addEventListener("click", () => this.restore());
    byId("model").addEventListener("change", () => this.report(""));
  }

  // `cards` are from /v1/models, or null if the server has no such route.
  offer(cards, fleet) {
    const { picker, running } = this;
    picker.offer(cards ?? [], fleet, Boolean(cards));
    const isInUse = byId("turns").hasChildNodes() || !this.draft.isEmpty;
    byId("chat").hidden = !(picker.name || picker.awaitsModels || isInUse);
    running?.answer.showWaiting(picker.needsLoading(running.answer.model));
  }

  noteOutage() {
    if (this.problem) this.problem.hasSeenOutage = true;
  }

  // An error that the server's return has outdated goes. Any other stays until it is acted on.
  noteReady() {
    if (this.problem?.isOutage && this.problem.hasSeenOutage) this.report("");
  }

  report(text, isOutage = false) {
    this.problem = text ? { isOutage, hasSeenOutage: false } : null;
    const shown = text || (this.withdrawn ? "Your last message got no answer." : "");
    setText(byId("chat-problem-text"), shown);
    byId("chat-problem").hidden = !shown;
    byId("restore").hidden = !this.withdrawn;
  }

  restore() {
    this.draft.restore(this.withdrawn);
    this.withdrawn = null;
    this.report("");
    this.draft.box.focus();
  }

  stop() {
    this.running?.controller.abort();
  }

  clear() {
    this.stop();
    this.setRunning(null);
    [this.history, this.withdrawn] = [[], null];
    this.transcript.clear();
    this.report("");
    this.draft.box.focus();
  }

  async send() {
    if (this.draft.numReading && !(await this.draft.reading)) return;
    if (this.running || this.draft.isEmpty) return;
    if (!this.picker.name) return this.report("This server has no model to chat with.", true);
    let fields;
    try {
      fields = this.settings.read();
    } catch (error) {
      return this.report(error.message);
    }
    this.withdrawn = null;
    this.report("");
    this.settings.show(false);
    await this.ask(this.draft.take(), fields);
    this.poll(); // a model may have been loaded, or the server may have gone
  }

  async ask(message, fields) {
    const model = this.picker.use();
    const asked = userMessage(message);
    const messages = [...this.settings.systemMessages, ...this.history, asked];
    const answer = this.transcript.ask(message, model);
    answer.showWaiting(this.picker.needsLoading(model));
    const running = { answer, controller: new AbortController() };
    this.setRunning(running);
    const error = await this.stream({ model, messages, ...fields }, running).catch((each) => each);
    if (this.running !== running) return; // it was cleared
    this.setRunning(null);
    const wasStopped = running.controller.signal.aborted;
    if (error && !answer.hasBegun) {
      answer.remove();
      if (this.draft.isEmpty) this.draft.restore(message);
      else this.withdrawn = message;
    } else {
      if (error) answer.facts.set("end", wasStopped ? "stopped" : "failed");
      answer.finish();
      this.history.push(asked, { role: "assistant", content: answer.text.source });
    }
    if (error) this.report(wasStopped ? "" : this.explain(error), error.isOutage);
  }

  // What was said before may be the cause: it fills the context, or has images.
  explain({ message, status }) {
    const mayBeHistory = this.history.length && [400, 413].includes(status);
    const sentence = /[.?!]$/.test(message) ? message : `${message}.`;
    return `Error: ${sentence}${mayBeHistory ? " Earlier messages count too, until Clear." : ""}`;
  }

  async stream(fields, { answer, controller }) {
    const body = { ...fields, stream: true, stream_options: { include_usage: true } };
    const response = await this.api.post("v1/chat/completions", body, controller.signal);
    const worker = response.headers.get("x-stoker-worker");
    if (worker) answer.facts.set("worker", worker);
    const loadSeconds = Number(response.headers.get("x-stoker-load-seconds"));
    if (loadSeconds) answer.facts.set("load", `loaded in ${formatSeconds(loadSeconds)}`);
    for await (const chunk of streamedChunks(response)) answer.take(chunk);
  }

  // Stop has a place of its own, so that no second click or tap on Send can land on it.
  setRunning(running) {
    const hadFocus = document.activeElement === byId("stop");
    this.running = running;
    byId("send").setAttribute("aria-disabled", Boolean(running));
    byId("stop").hidden = !running;
    if (hadFocus) this.draft.box.focus();
  }
}
