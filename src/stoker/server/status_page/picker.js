// The choice of a model. A closed <select> cuts a long name, so it lies unseen over one that wraps.

const MODEL_GROUPS = { loaded: "Loaded", stored: "Not loaded", away: "Workers are out" };

class Picker {
  select = byId("model");
  states = new Map(); // by name: a key of MODEL_GROUPS
  wanted = null; // the model that the user last chose or used
  awaitsModels = false; // the server loads models on demand, and has none on disk

  constructor() {
    this.select.addEventListener("change", () => this.use());
  }

  get name() {
    return this.select.value;
  }

  needsLoading(name) {
    return this.states.get(name) === "stored";
  }

  use() {
    this.wanted = this.name;
    this.describe();
    return this.name;
  }

  // `cards` are from /v1/models, where another make of server behind a router has no task.
  offer(cards, fleet, hasList) {
    const states = new Map(
      cards
        .filter(({ task }) => (task ?? "generate") === "generate")
        .map(({ id, loaded }) => [id, loaded === false ? "stored" : "loaded"]),
    );
    // The wanted model stays while its workers are out, so that no other answers in its place.
    const isOut = ({ healthy, models }) => !healthy && models.includes(this.wanted);
    if (!states.has(this.wanted) && fleet?.workers.some(isOut)) states.set(this.wanted, "away");
    if (JSON.stringify([...states]) !== JSON.stringify([...this.states])) this.list(states);
    this.awaitsModels = hasList && !fleet && cards.length === 0;
    this.describe();
  }

  list(states) {
    const kept = [this.wanted, this.name].find((name) => states.has(name));
    this.states = states;
    this.select.replaceChildren();
    for (const [state, label] of Object.entries(MODEL_GROUPS)) {
      const names = [...states.keys()].filter((name) => states.get(name) === state);
      if (!names.length) continue;
      const group = Object.assign(add(this.select, "optgroup"), { label });
      for (const name of names) group.append(new Option(name, name));
    }
    this.select.value = kept ?? this.select.options[0]?.value;
  }

  describe() {
    const { name, wanted } = this;
    const state = this.states.get(name);
    const notes = [
      wanted && wanted !== name && `${wanted} is no longer served.`,
      this.awaitsModels && "This server has no model yet. Get one with “stoker pull”.",
      state === "stored" && "Not loaded. Your next message loads it.",
      state === "away" && "Its workers are out.",
    ];
    setText(byId("model-name"), name || "No model");
    byId("picker").dataset.state = state ?? "away";
    setText(byId("model-note"), notes.filter(Boolean).join(" "));
  }
}
