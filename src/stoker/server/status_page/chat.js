// The chat box. The conversation lives only in this page.

// The message of an error response, which a proxy may have written.
async function problemOf(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `the server answered ${response.status}`;
}

async function* streamedChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the answer was cut off");
}

class Answer {
  startedAt = performance.now();
  facts = new Map();

  constructor() {
    this.element = add(byId("messages"), "div", "assistant");
    this.element.setAttribute("aria-busy", "true");
    this.reasoning = add(this.element, "p", "reasoning");
    this.text = add(this.element, "p", "text");
  }

  take({ choices: [choice], usage }) {
    const { content, reasoning } = choice?.delta ?? {};
    if (reasoning) this.reasoning.append(reasoning);
    if (content) this.text.append(content);
    if ((content || reasoning) && !this.facts.has("first")) {
      const seconds = (performance.now() - this.startedAt) / 1000;
      this.facts.set("first", `first token in ${formatSeconds(seconds)}`);
    }
    if (choice?.finish_reason === "length") this.facts.set("end", "reached the length limit");
    if (usage) {
      const cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
      this.facts.set("in", `${usage.prompt_tokens} tokens in (${cached} cached)`);
      this.facts.set("out", `${usage.completion_tokens} out`);
    }
  }

  finish() {
    this.element.setAttribute("aria-busy", "false");
    add(this.element, "p", "note", [...this.facts.values()].join(" · "));
  }
}

class Chat {
  messages = [];
  running = null; // an AbortController, while an answer streams

  // `request` is like fetch, and adds the API key.
  constructor(request) {
    this.request = request;
    byId("compose").addEventListener("submit", (event) => {
      event.preventDefault();
      this.send();
    });
    byId("message").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.send();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.running?.abort();
    });
    byId("stop").addEventListener("click", () => this.running?.abort());
    byId("clear").addEventListener("click", () => this.clear());
  }

  // `cards` are from /v1/models. Another make of server behind a router gives no task.
  offer(cards) {
    const select = byId("model");
    const names = cards.filter(({ task }) => (task ?? "generate") === "generate").map(({ id }) => id);
    // The chosen model stays while its workers are away, so that no other answers in its place.
    if (select.value && !names.includes(select.value)) names.push(select.value);
    const offered = [...select.options].map(({ value }) => value);
    if (JSON.stringify(names) === JSON.stringify(offered)) return;
    const option = (name) => new Option(name, name, false, name === select.value);
    select.replaceChildren(...names.map(option));
    byId("chat").hidden = false;
  }

  clear() {
    this.running?.abort();
    this.messages = [];
    byId("messages").replaceChildren();
    showProblem(byId("chat-problem"), "");
    byId("message").focus();
  }

  async send() {
    const input = byId("message");
    const content = input.value;
    if (this.running || !content.trim()) return;
    input.value = "";
    showProblem(byId("chat-problem"), "");
    const { messages } = this; // clear() swaps the list, and a late answer must not join the new one
    const asked = { role: "user", content };
    const question = add(byId("messages"), "p", "user", content);
    const answer = new Answer();
    question.scrollIntoView({ block: "nearest" });
    this.setRunning(new AbortController());
    let hasFailed = false;
    try {
      await this.stream([...messages, asked], answer);
    } catch (error) {
      hasFailed = !this.running.signal.aborted;
      answer.facts.set("end", hasFailed ? "failed" : "stopped");
      // fetch reports every failure of the network as a TypeError.
      const problem = error instanceof TypeError ? "the connection failed" : error.message;
      if (hasFailed) showProblem(byId("chat-problem"), `Error: ${problem}`);
    }
    this.setRunning(null);
    if (hasFailed && !answer.facts.has("first") && !input.value) {
      question.remove();
      answer.element.remove();
      input.value = content; // for another try
    } else {
      this.following(() => answer.finish());
      messages.push(asked, { role: "assistant", content: answer.text.textContent });
    }
  }

  async stream(messages, answer) {
    const options = { stream: true, stream_options: { include_usage: true } };
    const response = await this.request("v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ model: byId("model").value, messages, ...options }),
      signal: this.running.signal,
    });
    if (!response.ok) throw new Error(await problemOf(response));
    const worker = response.headers.get("x-stoker-worker");
    if (worker) answer.facts.set("worker", worker);
    for await (const chunk of streamedChunks(response)) this.following(() => answer.take(chunk));
  }

  // Keeps the end in view, unless the reader has scrolled away from it.
  following(change) {
    const log = byId("messages");
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    change();
    if (wasAtEnd) log.scrollTop = log.scrollHeight;
  }

  setRunning(controller) {
    const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
    this.running = controller;
    byId("send").hidden = Boolean(controller);
    byId("stop").hidden = !controller;
    if (hadFocus) byId("message").focus(); // that button is now hidden
  }
}
