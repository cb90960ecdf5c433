// The tiles and the table.

const CHART_SECONDS = REQUEST_SECONDS;

// One figure's value and chart, in a tile or a cell.
class Display {
  points = [];

  constructor(figure, parent, isTile) {
    this.figure = figure;
    this.element = parent;
    parent.dataset.figure = figure.id;
    this.value = add(parent, "div", "value");
    this.note = isTile ? add(parent, "p", "note") : null;
    this.scale = isTile ? add(parent, "p", "note scale") : null;
    this.scale?.setAttribute("aria-hidden", "true");
    this.chart = new Chart(parent, CHART_SECONDS);
  }

  get applies() {
    return this.points.some(([, value]) => value !== undefined);
  }

  get top() {
    return Math.max(this.figure.minTop, ...this.points.map(([, value]) => value || 0));
  }

  update(histories, now) {
    const value = this.figure.of(histories);
    const isAfterPause = now - this.points.at(-1)?.[0] > 3 * RATE_SECONDS;
    if (isAfterPause) this.points.push([now, undefined]);
    this.points = [...this.points.filter(([time]) => time >= now - CHART_SECONDS), [now, value]];
    setText(this.value, formatted(this.figure.format, value));
    if (this.note) setText(this.note, this.figure.note(histories));
  }

  draw(now, top = this.top) {
    this.chart.svg.toggleAttribute("hidden", !this.applies);
    this.chart.draw(this.points, now, top);
    if (this.scale) setText(this.scale, this.figure.format(top));
  }
}

class Row {
  history = new History();

  constructor(name) {
    this.element = add(byId("rows"), "tr");
    const heading = add(this.element, "th");
    heading.scope = "row";
    this.name = add(heading, "div", "", name);
    this.note = add(heading, "p", "note");
    this.displays = FIGURES.map((figure) => {
      const cell = add(this.element, "td");
      cell.dataset.label = figure.column;
      return new Display(figure, cell, false);
    });
  }

  // From an entry of /workers.
  describe({ healthy, problem, kind, models }) {
    this.name.className = "state";
    this.name.dataset.good = healthy;
    setText(this.note, healthy ? `${kind} · ${models.join(", ") || "no model"}` : `Out: ${problem}`);
  }
}

class Status {
  rows = new Map();
  startedAt = null;
  updatedAt = null;

  constructor() {
    this.tiles = FIGURES.filter(({ title }) => title).map((figure) => {
      const tile = add(byId("tiles"), "div", "card tile");
      tile.hidden = true;
      add(tile, "h2", "", figure.title);
      return new Display(figure, tile, true);
    });
    this.columns = FIGURES.map(({ column }) => add(byId("columns"), "th", "", column));
    for (const column of this.columns) column.scope = "col";
    byId("windows").textContent =
      `Rates cover ${RATE_SECONDS} s. Times, hit rates and charts cover ${REQUEST_SECONDS} s.`;
  }

  showState(state, problem = "") {
    setText(byId("state"), state);
    byId("state").dataset.good = !problem;
    showProblem(byId("problem"), problem);
  }

  showFailure(state, problem) {
    this.showState(state, problem);
    byId("figures").classList.add("stale");
  }

  // `server` is from parseMetrics, and `fleet` is a router's answer at /workers.
  update(server, fleet, now) {
    const workers = new Map(fleet?.workers.map((worker) => [worker.url, worker]));
    const numUp = fleet?.workers.filter(({ healthy }) => healthy).length;
    const role = fleet ? `router · ${fleet.policy} · ${numUp} of ${workers.size} up` : "worker";
    setText(byId("role"), role);
    setText(byId("rows-title"), fleet ? "Workers" : "Models");
    setText(byId("no-rows"), fleet ? "None has joined." : "None is loaded.");
    document.title = `Stoker ${fleet ? "router" : "worker"} · ${location.host}`;
    byId("figures").classList.remove("stale");

    this.listRows(new Set((fleet ? workers : server.readings).keys()));
    const isSameProcess = this.updatedAt !== null && server.startedAt === this.startedAt;
    for (const [name, row] of this.rows) {
      if (!isSameProcess) row.history = new History();
      // A model that was loaded since the last reading has counted from 0, its first request too.
      else if (!fleet && !row.history.last) row.history.add({}, this.updatedAt);
      row.history.add(server.readings.get(name) ?? {}, now);
      if (fleet) row.describe(workers.get(name));
      for (const display of row.displays) display.update([row.history], now);
    }
    [this.startedAt, this.updatedAt] = [server.startedAt, now];
    this.draw(now);
  }

  listRows(names) {
    for (const [name, row] of this.rows) {
      if (names.has(name)) continue;
      row.element.remove();
      this.rows.delete(name);
    }
    for (const name of names) if (!this.rows.has(name)) this.rows.set(name, new Row(name));
    byId("no-rows").hidden = names.size > 0;
    byId("table").hidden = byId("windows").hidden = names.size === 0;
  }

  draw(now) {
    const rows = [...this.rows.values()];
    for (const tile of this.tiles) {
      tile.update(rows.map(({ history }) => history), now);
      tile.element.hidden = !tile.applies;
      tile.draw(now);
    }
    this.columns.forEach((column, at) => {
      const cells = rows.map(({ displays }) => displays[at]);
      const top = Math.max(...cells.map((cell) => cell.top)); // one scale, so that rows compare
      column.hidden = !cells.some((cell) => cell.applies);
      for (const cell of cells) {
        cell.element.hidden = column.hidden;
        cell.draw(now, top);
      }
    });
  }
}
