// Signs in if that is needed, and then asks the server for its state, over and over.
// URLs are relative, so the page also works under a proxy's path prefix.

const POLL_MS = 1000;
const MAX_POLL_MS = 10_000;
const PATIENCE_MS = 10_000;
const IDLE_RATIO = 5; // a server that is slow to answer is asked less often

class KeyRefused extends Error {}

async function refresh(request, status, chat) {
  async function get(path) {
    const response = await request(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.status === 401) throw new KeyRefused();
    return response;
  }

  const metrics = await get("metrics");
  const now = performance.now() / 1000;
  if (!metrics.ok) throw new Error(await problemOf(metrics));
  const server = parseMetrics(await metrics.text());
  // A worker with only tensor models has no /v1/models.
  const canList = server.isRouter || [...server.readings.values()].some((each) => "tokens" in each);
  const [health, fleet, models] = await Promise.all([
    get("health"),
    server.isRouter ? get("workers").then((response) => response.json()) : null,
    canList ? get("v1/models") : null,
  ]);
  status.update(server, fleet, now);
  if (health.ok) status.showState("Ready");
  else status.showState("Not ready", `Not ready: ${await problemOf(health)}`);
  if (models?.ok) chat.offer((await models.json()).data);
}

// The key lives only in this closure: never in a URL, a cookie or the browser's storage.
async function run(key) {
  const authorization = key ? { Authorization: `Bearer ${key}` } : {};
  const request = (path, options) =>
    fetch(path, { ...options, cache: "no-store", headers: { ...options.headers, ...authorization } });
  const status = new Status();
  const chat = new Chat(request);
  for (;;) {
    const startedAt = performance.now();
    try {
      if (!document.hidden) await refresh(request, status, chat);
    } catch (error) {
      if (error instanceof KeyRefused) {
        status.showFailure("Signed out", "The server wants another API key. Reload to give it.");
      } else {
        status.showFailure("Unreachable", `The server does not answer (${error.message}). Retrying.`);
      }
    }
    const pause = Math.max(POLL_MS, IDLE_RATIO * (performance.now() - startedAt));
    await new Promise((resolve) => setTimeout(resolve, Math.min(pause, MAX_POLL_MS)));
  }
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
