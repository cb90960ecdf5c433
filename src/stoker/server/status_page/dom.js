// Small helpers for the document. Whatever a server says is set as text, never as markup.

const SVG = "http://www.w3.org/2000/svg";

const byId = (id) => document.getElementById(id);

function add(parent, tag, className = "", text = "") {
  const child = parent.appendChild(document.createElement(tag));
  if (className) child.className = className;
  child.textContent = text;
  return child;
}

// Leaves equal text alone, so that a selection lasts and a screen reader does not repeat it.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showProblem(element, text) {
  setText(element, text);
  element.hidden = !text;
}

function addButton(parent, className, text) {
  const button = add(parent, "button", className, text);
  button.type = "button";
  return button;
}

// navigator.clipboard is missing on plain HTTP to another machine, where the older way still works.
async function writeClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const wasCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return wasCopied;
  }
}

async function copyFrom(button, text) {
  button.textContent = (await writeClipboard(text)) ? "Copied" : "Could not copy";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

// A line over the last `seconds`, with gaps where there is no value.
class Chart {
  constructor(parent, seconds) {
    this.seconds = seconds;
    const svg = (this.svg = parent.appendChild(document.createElementNS(SVG, "svg")));
    svg.setAttribute("class", "chart");
    svg.setAttribute("viewBox", `0 0 ${seconds} 1`);
    svg.setAttribute("preserveAspectRatio", "none");
    svg.setAttribute("aria-hidden", "true");
    [this.area, this.line] = ["area", "line"].map((name) => {
      const path = svg.appendChild(document.createElementNS(SVG, "path"));
      path.setAttribute("class", name);
      return path;
    });
  }

  // `points` are [time, value], oldest first. `top` is the value at the upper edge.
  draw(points, now, top) {
    const runs = [[]];
    for (const [time, value] of points) {
      if (Number.isFinite(value)) runs.at(-1).push([this.seconds - (now - time), 1 - value / top]);
      else runs.push([]);
    }
    const drawn = runs.filter((run) => run.length);
    const area = (run) => `M${run[0][0]},1L${run.join("L")}V1Z`;
    this.line.setAttribute("d", drawn.map((run) => `M${run[0]}L${run.join("L")}`).join(""));
    this.area.setAttribute("d", drawn.map(area).join(""));
  }
}
