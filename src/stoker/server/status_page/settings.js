// The system prompt and the sampling settings. An empty one is not sent, so the model's applies.

const SAMPLING = [
  { field: "temperature", label: "Temperature", min: 0, max: 100 },
  { field: "top_p", label: "Top-p", min: 0, max: 1 },
  { field: "top_k", label: "Top-k", min: 0, isWhole: true },
  { field: "min_p", label: "Min-p", min: 0, max: 1 },
  { field: "repetition_penalty", label: "Repetition penalty", min: 0.01, max: 100 },
  { field: "max_tokens", label: "Max tokens", min: 1, isWhole: true },
  { field: "seed", label: "Seed", min: 0, isWhole: true },
];

// Takes a decimal comma too, which an <input type="number"> may drop: "0,7" would be 7.
function parseSetting(text, { label, min, max, isWhole }) {
  const isNumber = (isWhole ? /^\d+$/ : /^(\d+[.,]?\d*|[.,]\d+)$/).test(text);
  const value = Number(text.replace(",", "."));
  if (isNumber && value >= min && value <= (max ?? Number.MAX_SAFE_INTEGER)) return value;
  if (!isWhole) throw new Error(`${label} must be a number from ${min} to ${max}.`);
  throw new Error(`${label} must be a whole number from ${min}, of up to 15 digits.`);
}

class Settings {
  panel = byId("settings");
  button = byId("show-settings");

  constructor() {
    this.inputs = SAMPLING.map(({ label, isWhole }) =>
      Object.assign(add(add(this.panel, "label", "", label), "input"), {
        placeholder: "default",
        inputMode: isWhole ? "numeric" : "decimal",
        autocomplete: "off",
      }),
    );
    this.button.addEventListener("click", () => this.show(this.panel.hidden));
    this.panel.addEventListener("input", () => this.count());
    this.count(); // a browser may have filled them in after a reload
  }

  show(isShown) {
    this.panel.hidden = !isShown;
    this.button.setAttribute("aria-expanded", isShown);
  }

  // The button tells that settings are in force while the panel is closed.
  count() {
    const controls = [...this.panel.querySelectorAll("input, select, textarea")];
    const numSet = controls.filter(({ value }) => value.trim()).length;
    setText(this.button, numSet ? `Settings (${numSet})` : "Settings");
  }

  get systemMessages() {
    const content = byId("system").value;
    return content.trim() ? [{ role: "system", content }] : [];
  }

  // The fields of a request. At a bad value, it moves the focus there and throws.
  read() {
    const fields = {};
    SAMPLING.forEach((setting, at) => {
      const input = this.inputs[at];
      const text = input.value.normalize("NFKC").trim();
      try {
        if (text) fields[setting.field] = parseSetting(text, setting);
      } catch (error) {
        this.show(true);
        input.focus();
        throw error;
      }
    });
    const thinking = byId("thinking").value;
    if (thinking) fields.chat_template_kwargs = { enable_thinking: thinking === "true" };
    return fields;
  }
}
