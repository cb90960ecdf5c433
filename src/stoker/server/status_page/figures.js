// The figures that the page shows, and how each is worked out from readings.
// A figure is undefined where it does not apply, and NaN where nothing has happened of late.

const RATE_SECONDS = 5;
const REQUEST_SECONDS = 60; // for figures to which each request adds one observation
const COUNTERS = ["tokens", "requests", "seconds", "timed", "lookups", "hits"];

// The recent readings of one model or worker. Times are in seconds.
class History {
  readings = [];

  get last() {
    return this.readings.at(-1);
  }

  add(reading, time) {
    const wasReset = COUNTERS.some((field) => reading[field] < this.last?.[field]);
    if (wasReset) this.readings = [];
    this.readings.push({ ...reading, time });
    while (this.readings[1]?.time <= time - REQUEST_SECONDS) this.readings.shift();
  }

  // The reading from about so long before the last.
  before(seconds) {
    const limit = this.last.time - seconds;
    return this.readings.findLast(({ time }) => time <= limit) ?? this.readings[0];
  }

  growth(field, seconds) {
    return this.last[field] - (this.before(seconds)[field] ?? 0);
  }
}

const having = (histories, field) => histories.filter(({ last }) => field in last);

function sum(histories, field, valueOf = ({ last }) => last[field]) {
  const values = having(histories, field).map(valueOf);
  const known = values.filter(Number.isFinite);
  if (known.length) return known.reduce((a, b) => a + b);
  return values.length ? NaN : undefined;
}

function rate(histories, field) {
  const elapsed = (history) => history.last.time - history.before(RATE_SECONDS).time;
  return sum(histories, field, (each) => each.growth(field, RATE_SECONDS) / elapsed(each));
}

function ratio(histories, above, below) {
  const growth = (field) => sum(histories, field, (each) => each.growth(field, REQUEST_SECONDS));
  if (growth(below) === undefined) return undefined;
  return growth(below) ? growth(above) / growth(below) : NaN;
}

function mean(histories, field) {
  const count = having(histories, field).length;
  return count ? sum(histories, field) / count : undefined;
}

// Interpolates within a bucket, as Prometheus does.
function firstTokenQuantile(histories, share) {
  const counts = new Map(); // cumulative, by rising bound
  for (const history of having(histories, "firstTokens")) {
    const earlier = history.before(REQUEST_SECONDS).firstTokens;
    for (const [bound, count] of history.last.firstTokens) {
      counts.set(bound, (counts.get(bound) ?? 0) + count - (earlier?.get(bound) ?? 0));
    }
  }
  if (!counts.size) return undefined;
  const rank = share * counts.get(Infinity);
  let [lower, below] = [0, 0];
  for (const [bound, count] of counts) {
    if (rank && count >= rank) {
      if (bound === Infinity) return lower;
      return lower + ((bound - lower) * (rank - below)) / (count - below);
    }
    [lower, below] = [bound, count];
  }
  return NaN;
}

function formatNumber(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

function formatSeconds(value) {
  return value < 1 ? `${formatNumber(value * 1000)} ms` : `${formatNumber(value)} s`;
}

const formatShare = (value) => `${formatNumber(value * 100)}%`;
const formatted = (format, value) => (Number.isFinite(value) ? format(value) : "–");

// `of` takes the histories of one row, or of all. One with no `title` has a column but no tile.
// A chart's upper edge is its highest value, but at least `minTop`.
const FIGURES = [
  {
    id: "tokens", title: "Throughput", column: "Tokens/s", format: formatNumber, minTop: 1,
    of: (histories) => rate(histories, "tokens"),
    note: () => "generated tokens per second",
  },
  {
    id: "ttft", title: "Time to first token", column: "TTFT", format: formatSeconds, minTop: 0.01,
    of: (histories) => firstTokenQuantile(histories, 0.5),
    note: (histories) =>
      `median; p95 ${formatted(formatSeconds, firstTokenQuantile(histories, 0.95))}`,
  },
  {
    id: "requests", title: "Requests", column: "Req/s", format: formatNumber, minTop: 1,
    of: (histories) => rate(histories, "requests"),
    note: () => "per second",
  },
  {
    id: "latency", title: "Latency", column: "Latency", format: formatSeconds, minTop: 0.01,
    // A generation's length is the client's choice, so its latency says little.
    of: (histories) => ratio(histories.filter(({ last }) => !last.firstTokens), "seconds", "timed"),
    note: () => "mean, without generation",
  },
  {
    id: "running", column: "Active", format: formatNumber, minTop: 4,
    of: (histories) => sum(histories, "running"),
  },
  {
    id: "waiting", title: "Queue", column: "Queue", format: formatNumber, minTop: 4,
    of: (histories) => sum(histories, "waiting"),
    note: () => "requests waiting",
  },
  {
    id: "usage", title: "Cache use", column: "Cache use", format: formatShare, minTop: 1,
    of: (histories) => mean(histories, "usage"),
    note: () => "held by running requests",
  },
  {
    id: "hits", title: "Hit rate", column: "Hit rate", format: formatShare, minTop: 1,
    of(histories) {
      // A router counts a prompt when it is sent, and its hits when the answer begins.
      const share = ratio(histories, "hits", "lookups");
      return share > 1 ? 1 : share;
    },
    note: () => "prompt tokens found cached",
  },
];
