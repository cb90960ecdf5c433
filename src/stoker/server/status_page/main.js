// Signs in if that is needed, and then asks the server for its state, over and over.

const POLL_MS = 1000;
const MAX_POLL_MS = 10_000;
const IDLE_RATIO = 5; // a server that is slow to answer is asked less often

class Poller {
  hasModelList = true; // a worker with only tensor models has no /v1/models
  startedAt = null; // of the server's process
  isDue = false;
  endPause = () => {};

  constructor(api) {
    this.api = api;
    this.status = new Status();
    this.chat = new Chat(api, () => this.wake());
    document.addEventListener("visibilitychange", () => this.wake());
  }

  // Asks again without the usual pause.
  wake() {
    this.isDue = true;
    this.endPause();
  }

  async run() {
    for (;;) {
      const startedAt = performance.now();
      this.isDue = false;
      if (!document.hidden) await this.refresh().catch((error) => this.fail(error));
      if (this.isDue) continue;
      const pause = Math.max(POLL_MS, IDLE_RATIO * (performance.now() - startedAt));
      await new Promise((resolve) => {
        this.endPause = resolve;
        setTimeout(resolve, Math.min(pause, MAX_POLL_MS));
      });
    }
  }

  async refresh() {
    const { api, status, chat } = this;
    const metrics = await api.get("metrics");
    const now = performance.now() / 1000;
    if (!metrics.ok) throw await refusalOf(metrics);
    const server = parseMetrics(await metrics.text());
    if (server.startedAt !== this.startedAt) this.noteOutage();
    this.startedAt = server.startedAt;
    const [health, fleet, models] = await Promise.all([
      api.get("health"),
      server.isRouter ? api.get("workers").then((response) => response.json()) : null,
      this.hasModelList ? api.get("v1/models") : null,
    ]);
    status.update(server, fleet, now);
    if (models?.ok) chat.offer((await models.json()).data, fleet);
    if (models?.status === 404) chat.offer(null, fleet);
    if (health.ok) {
      status.showState("Ready");
      chat.noteReady();
    } else {
      status.showState("Not ready", `Not ready: ${(await refusalOf(health)).message}`);
      this.noteOutage();
    }
    if (models?.status === 404) this.hasModelList = false;
  }

  fail(error) {
    this.noteOutage();
    if (error.status === 401) this.status.showFailure("Signed out", error.message);
    else this.status.showFailure("Unreachable", `${error.message} This page keeps trying.`);
  }

  // What answers next may be another server.
  noteOutage() {
    this.hasModelList = true;
    this.chat.noteOutage();
  }
}

// The address holds the view, so that it can be bookmarked.
function showView() {
  const links = [...byId("views").children];
  const current = links.find(({ hash }) => hash === location.hash) ?? links[0];
  for (const link of links) link.setAttribute("aria-current", link === current);
  document.body.dataset.view = current.hash.slice(1);
}

function run(key) {
  showView();
  addEventListener("hashchange", showView);
  new Poller(new Api(key)).run();
}

// Unlike fetch, this gives a parsed document, and the page's policy forbids parsing a string.
function loadPage(key) {
  return new Promise((resolve, reject) => {
    const fail = (problem) => reject(new Error(problem));
    if (/[^ -~]/.test(key)) return fail("That key has a character that a browser cannot send.");
    const request = new XMLHttpRequest();
    request.open("GET", location.href);
    request.setRequestHeader("Authorization", `Bearer ${key}`);
    request.responseType = "document";
    request.timeout = PATIENCE_MS;
    request.onerror = request.ontimeout = () => fail("The server does not answer.");
    request.onload = () => {
      if (request.status === 200) resolve(request.response);
      else if (request.status === 401) fail("That key is wrong.");
      else fail(`The server answered ${request.status}.`);
    };
    request.send();
  });
}

async function signIn(event) {
  event.preventDefault();
  const form = event.target;
  const key = byId("key").value.trim();
  try {
    const page = await loadPage(key);
    if (!form.isConnected) return; // it was submitted twice
    page.querySelector("noscript").remove();
    document.body.replaceWith(page.body);
    run(key);
  } catch (error) {
    if (!form.isConnected) return;
    showProblem(byId("key-problem"), error.message);
    byId("key").select();
  }
}

if (byId("sign-in")) byId("sign-in").addEventListener("submit", signIn);
else run(null);
